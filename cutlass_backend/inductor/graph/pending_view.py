"""Views that a fused call needs and the graph lacks. They become nodes only if the call is made.

A masked index is made in the same way, although its steps are arithmetic.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.aten.views import base
from cutlass_backend.inductor.compat import fake_mode_of


@dataclass(frozen=True)
class PendingView:
    source: Node
    steps: tuple[tuple[Any, tuple[Any, ...]], ...]  # each view's op, and its arguments after the first

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        """Holds the view's fake value, as a node's `meta` does."""
        value = value_of(self.source)
        with fake_mode_of(value):
            for target, args in self.steps:
                value = target(value, *torch.fx.map_arg(args, value_of))
        return {"val": value}


Argument = Node | PendingView


def base_of(argument: Argument) -> Node:
    """The node whose memory the argument shows."""
    return base(argument if isinstance(argument, Node) else argument.source)
