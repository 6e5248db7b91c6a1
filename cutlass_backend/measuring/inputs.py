"""Copies of a graph's inputs in the host's memory, from which equal inputs can be made later.

The values are kept because they matter: an index must be in range, and a card's power depends on its data.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_backend.compat import is_traceable_wrapper_subclass
from cutlass_backend.errors import UnsupportedError


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(frozen=True, eq=False)
class _Copy:
    """A plain tensor."""

    content: Tensor  # the bytes of its storage, from its first element to its last
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_Copy":
        offset, shape, strides = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        start, stop = (index * tensor.itemsize for index in (offset, offset + (last + 1 if tensor.numel() else 0)))
        content = _bytes_of(tensor.untyped_storage())[start:stop].to("cpu", copy=True)
        return _Copy(content, tensor.dtype, offset, shape, strides)

    def region_in(self, storage: torch.UntypedStorage) -> Tensor:
        start = self.offset * self.dtype.itemsize
        return _bytes_of(storage)[start : start + len(self.content)]


class Inputs:
    """New tensors for a graph to run on, and the means to undo what it writes into them."""

    def __init__(self, saved: "SavedInputs") -> None:
        self._storages: dict[tuple[torch.device, int, int], torch.UntypedStorage] = {}
        self._regions: list[tuple[Tensor, _Copy]] = []
        self._written: list[tuple[Tensor, Tensor, torch.dtype]] = []
        self._values = [make(self) for make in saved.makers]
        self._computed = saved.computed
        self.differentiable = [x for x in self._values if isinstance(x, Tensor) and x.requires_grad]
        self.gpu = next((device for device, _, _ in self._storages if device.type == "cuda"), None)

    def tensor(self, copy: _Copy, device: torch.device, address: int, size: int) -> Tensor:
        """Tensors that shared the storage at `address` share the new one too."""
        key = (device, address, size)
        if key not in self._storages:
            self._storages[key] = torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()
        storage = self._storages[key]
        self._regions.append((copy.region_in(storage).copy_(copy.content), copy))
        return torch.empty(0, dtype=copy.dtype, device=device).set_(storage, copy.offset, copy.shape, copy.strides)

    def arguments(self) -> list[Any]:
        """Autograd forbids writing into a leaf. So an input that was no leaf becomes none again, with no copy."""
        values = list(self._values)
        for index in self._computed:
            values[index] = torch.ops.aten._unsafe_view(values[index], values[index].shape)
        return values

    def find_writes(self) -> None:
        """Notes which inputs have changed since they were made."""
        for region, copy in self._regions:
            original = copy.content.to(region.device)
            if not torch.equal(region, original):
                self._written.append((region, original, copy.dtype))

    def undo_writes(self, floats: bool) -> None:
        """Integers are always restored, because a position that advanced with every run would leave its range."""
        for region, original, dtype in self._written:
            if floats or not dtype.is_floating_point:
                region.copy_(original)


_Maker = Callable[[Inputs], Any]

# A weight that several graphs use is copied once.
_weights = WeakIdKeyDictionary()


def _plain_maker(tensor: Tensor) -> _Maker:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise UnsupportedError("an input is a sparse, nested, conjugated or negated tensor, which cannot be copied")
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"an input is on the device {tensor.device}, which cannot be timed")
    copy = _weights.get(tensor)
    layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if copy is None or (copy.dtype, copy.offset, copy.shape, copy.strides) != layout:
        copy = _Copy.of(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        _weights[tensor] = copy
    storage = tensor.untyped_storage()
    return functools.partial(
        Inputs.tensor, copy=copy, device=tensor.device, address=storage.data_ptr(), size=storage.nbytes()
    )


def _subclass_maker(tensor: Any) -> _Maker:
    """For a tensor that wraps others, as quantized weights do."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: _maker(getattr(tensor, name)) for name in names}
    kind, shape, strides = type(tensor), tensor.shape, tensor.stride()
    return lambda inputs: kind.__tensor_unflatten__(
        {name: make(inputs) for name, make in parts.items()}, context, shape, strides
    )


def _maker(value: Any) -> _Maker:
    """The result holds no reference to the script's tensors, so their memory is freed when it would have been."""
    if value is None or isinstance(value, int | float):
        return lambda inputs: value
    if type(value) in (Tensor, torch.nn.Parameter):
        make = _plain_maker(value)
    elif is_traceable_wrapper_subclass(value) and not type(value).__module__.startswith("torch.distributed"):
        make = _subclass_maker(value)
    else:
        raise UnsupportedError(f"an input is a {type(value).__name__}, which cannot be copied")
    requires_grad = value.requires_grad
    return lambda inputs: make(inputs).requires_grad_(requires_grad)


class SavedInputs:
    """Raises UnsupportedError for an input that it cannot copy."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.makers = [_maker(value) for value in arguments]
        self.computed = [index for index, x in enumerate(arguments) if isinstance(x, Tensor) and not x.is_leaf]
