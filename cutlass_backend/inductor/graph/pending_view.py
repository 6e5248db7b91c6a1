"""Views that a fused call needs and the graph lacks. They become nodes only if the call is made."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import value_of


@dataclass(frozen=True)
class PendingView:
    source: Node
    steps: tuple[tuple[Any, tuple[Any, ...]], ...]  # each view's op, and its arguments after the first

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        """As a node's."""
        value = value_of(self.source)
        with value.fake_mode:
            for target, args in self.steps:
                value = target(value, *torch.fx.map_arg(args, value_of))
        return {"val": value}


Argument = Node | PendingView
