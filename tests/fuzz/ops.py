"""What programs call besides torch's own ops: custom ops, and collectives that note their order."""

import contextlib

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from tests.support.quantised import int4_in_eager_ops

# A collective is told from the others by the name of its process group.
TAGS = [f"t{number}" for number in range(16)]
_GROUP = c10d.ProcessGroup(0, 2)

_events: list[tuple[str, str]] = []


def strides_that_matter(x):
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


@torch.library.custom_op("fuzz::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("fuzz::by_strides", mutates_args=[])
def by_strides(x: Tensor) -> Tensor:
    """Its values depend on its argument's strides, as those of a kernel that takes a pointer would."""
    shift = sum(place * stride for place, stride in enumerate(strides_that_matter(x), 1))
    return x.flatten().roll(shift).view(x.shape).clone(memory_format=torch.contiguous_format)


by_strides.register_fake(lambda x: x.new_empty(x.shape))


@torch.library.custom_op("fuzz::effect", mutates_args=[])
def effect(x: Tensor, tag: str) -> Tensor:
    _events.append(("effects", tag))
    return x.clone(memory_format=torch.contiguous_format)


effect.register_fake(lambda x, tag: x.new_empty(x.shape))
_register_effectful_op(torch.ops.fuzz.effect.default, _EffectType.ORDERED)


@torch.compiler.disable
def strides_outside(x):
    """Breaks the graph, and looks at the real tensor."""
    return torch.tensor(strides_that_matter(x), dtype=torch.int64, device=x.device)


def all_reduce(x, group):
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


def _all_reduce_(x, kind, group):
    """As among two ranks that hold the same values."""
    _events.append(("collectives", group))
    return x.mul_(2)


def _all_reduce(x, kind, group):
    return _all_reduce_(x.clone(memory_format=torch.contiguous_format), kind, group)


@contextlib.contextmanager
def recording():
    """Yields the collectives and effects in the order in which they run. Collectives send nothing meanwhile.

    It also gives the CPU a kernel for the GPU's int4 weights.
    """
    scoped = torch.library._scoped_library
    with scoped("_c10d_functional", "IMPL") as library, scoped("aten", "IMPL") as aten:
        aten.impl("_weight_int4pack_mm", int4_in_eager_ops, "CPU")
        for device in ("CPU", "CUDA"):
            library.impl("all_reduce", _all_reduce, device)
            library.impl("all_reduce_", _all_reduce_, device)
        for tag in TAGS:  # Inductor asks for the size of each group
            c10d._register_process_group(tag, _GROUP)
        _events.clear()
        try:
            yield _events
        finally:
            for tag in TAGS:
                c10d._unregister_process_group(tag)
