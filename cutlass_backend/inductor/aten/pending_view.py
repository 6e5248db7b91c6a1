"""Views that a fused call needs and the graph lacks. They become nodes only if the call is made.

Small tensors are made in the same way, although their steps are not views: a masked index, a table for each head, or an
adapter's scaled weights.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from cutlass_backend.inductor.aten.size_nodes import with_sizes
from cutlass_backend.inductor.aten.symbolic import value_of
from cutlass_backend.inductor.aten.views import base, is_indexing_view
from cutlass_backend.inductor.compat import fake_mode_of

# An op and its arguments after the first. In place of the op there may be a function, which is first given `call`.
# Sizes may be sympy expressions.
Step = tuple[Any, tuple[Any, ...]]


def flag(call: Callable[..., Any], like: Any, value: bool) -> Any:
    """A step that makes a 0-d tensor on the same device."""
    return call(torch.ops.aten.full.default, [], value, dtype=torch.bool, device=value_of(like).device)


def dense_copy(call: Callable[..., Any], matrix: Any, is_row_major: bool) -> Any:
    """A step that copies a matrix into row-major or column-major order."""
    aten, order = torch.ops.aten, [0, 1] if is_row_major else [1, 0]
    dense = call(aten.clone.default, call(aten.permute.default, matrix, order), memory_format=torch.contiguous_format)
    return call(aten.permute.default, dense, order)


def take_step(call: Callable[..., Any], value: Any, target: Any, args: tuple[Any, ...]) -> Any:
    """`call` applies an op, to nodes or to fake tensors."""
    return target(call, value, *args) if inspect.isfunction(target) else call(target, value, *args)


@dataclass(frozen=True)
class PendingView:
    source: Node
    steps: tuple[Step, ...]

    @functools.cached_property
    def meta(self) -> dict[str, Any]:
        """Holds the view's fake value, as a node's `meta` does."""

        def call(op: Any, *args: Any, **named: Any) -> Any:
            return op(*torch.fx.map_arg(with_sizes(call, self.source.graph, args), value_of), **named)

        value = value_of(self.source)
        with fake_mode_of(value):
            for target, args in self.steps:
                value = take_step(call, value, target, torch.fx.map_arg(args, value_of))
        return {"val": value}


Argument = Node | PendingView


def base_of(argument: Argument) -> Node:
    """The node whose memory the argument shows."""
    return base(argument if isinstance(argument, Node) else argument.source)


def is_copy(argument: Argument) -> bool:
    """Whether one of Inductor's kernels must write it."""
    steps = argument.steps if isinstance(argument, PendingView) else ()
    return any(target is not operator.getitem and not getattr(target, "is_view", False) for target, _ in steps)


def views_to(node: Node) -> list[Node]:
    """The node that this one is a view of, and then the views."""
    chain = [node]
    while is_indexing_view(chain[-1]) and not chain[-1].kwargs:
        chain.append(chain[-1].all_input_nodes[0])
    return chain[::-1]


def then(argument: Argument, *steps: Step) -> PendingView:
    """The argument after more steps. It starts before any views, so that it is equal for layers that each have their
    own views of one tensor."""
    if isinstance(argument, PendingView):
        return PendingView(argument.source, (*argument.steps, *steps))
    source, *views = views_to(argument)
    return PendingView(source, (*((view.target, view.args[1:]) for view in views), *steps))
