"""A model under torch.compile on the CPU, with the real pass, tuner, compilers and caches around the fake GPU.

Kernels are built, found and read as on a GPU. Only their launch is replaced, by eager ops.
"""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import torch

import cutlass_backend
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import graph_pass
from cutlass_backend.inductor.graph_pass import FusionPass, rules_for
from cutlass_backend.inductor.plan.gemm_plan import GemmPlan
from cutlass_backend.inductor.plan.planner import plan_graph
from cutlass_backend.jit.cache import Kind
from cutlass_backend.runtime import dispatch, fallback, kernel
from tests.support.tuning import THREE, FakeGpu

OPTIONS = THREE | {"min_gemm_size": 0, "max_candidates": 1}


def layer(x, w):
    return torch.relu(x @ w.T)


def arguments(rows=1024, dynamic=False, grad=False):
    x, w = torch.randn(rows, 64).bfloat16(), torch.randn(128, 64).bfloat16().requires_grad_(grad)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    return x, w


@dataclass
class Seen:
    passes: int = 0  # how often a graph was planned, which it is not if Inductor's cache answers
    launched: list = field(default_factory=list)  # the name of each kernel, and the cache that it was read from
    report: object = None


@contextlib.contextmanager
def on_the_fake_gpu(inductor=500.0):
    """Inductor's code takes `inductor` microseconds in every race."""
    seen, unfused = Seen(), fallback.runner

    def plan(self, graph, options):
        seen.passes += 1
        return plan_graph(graph, options, rules_for(options), any_device=True)

    class Kernel:
        def __init__(self, binary, cache, device):
            assert all(cache.read(Kind.BINARY, key) for key in (binary.key, binary.library))
            self.spec, self.folder = binary.spec, cache.directory

        def bind(self, *_):
            seen.launched.append((self.spec.name, self.folder))
            raise UnsupportedError("there is no GPU")

    patches = [
        (FusionPass, "plan", plan),
        (GemmPlan, "baseline", staticmethod(lambda size: lambda tensors: inductor)),
        (graph_pass, "Gpu", lambda index: FakeGpu()),
        (dispatch, "describe_device", lambda index: FakeGpu().device),
        (kernel, "Kernel", Kernel),
        (kernel, "load", kernel.load.__wrapped__),
        (fallback, "runner", lambda fusion, layouts, pointwise: unfused(fusion, layouts, None)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield seen


def serve(given=None, function=layer, inductor=500.0, **options):
    """Compiles and checks one call, as a process that has just started would."""
    torch._dynamo.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()
    cutlass_backend.report(clear=True)
    cutlass_backend.errors._warned.clear()
    given = given or arguments()
    with on_the_fake_gpu(inductor) as seen:
        got = torch.compile(function, backend="cutlass", options=OPTIONS | options)(*given)
    torch.testing.assert_close(got, function(*given))
    seen.report = cutlass_backend.report()
    return seen
