"""What we change in Inductor while it compiles its own code for a race."""

import types

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import LambdaFuture

from cutlass_backend.inductor.compat import triton_in_background


def test_a_triton_kernel_is_awaited_on_its_first_call_and_tunes_itself_without_pinned_memory():
    kernel, awaited = types.SimpleNamespace(optimize_mem=True), []
    kernel.run = lambda x, stream: (x, stream, kernel.optimize_mem)
    scope = {"triton_poi_0": LambdaFuture(lambda: awaited.append(1) or kernel)}
    with triton_in_background():
        AsyncCompile().wait(scope)
    assert not awaited
    assert [scope["triton_poi_0"].run(x, stream=7) for x in (1, 2)] == [(1, 7, False), (2, 7, True)]
    assert (scope["triton_poi_0"], awaited) == (kernel, [1])
