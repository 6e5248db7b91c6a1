"""A function's graph much as the post-grad pass would see it, with no compilation and no GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_backend.inductor.compat import select_decomp_table, view_to_reshape


def trace(function: Callable[..., Any], arguments: Sequence[Any], dynamic: bool = False) -> GraphModule:
    def call(*inputs: Any) -> Any:
        return function(*inputs)

    mode = "symbolic" if dynamic else "fake"
    with torch.no_grad():
        module: GraphModule = make_fx(call, select_decomp_table(), tracing_mode=mode, _allow_non_fake_inputs=True)(
            *arguments
        )
    module.graph.eliminate_dead_code()
    view_to_reshape(module)
    return module
