"""Runs `lean` kernels and their launcher on the CPU. docs/emulator.md says what that can and cannot show."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from cutlass_backend.ir.fusion import Workload
from cutlass_backend.ir.problem import Geometry, geometry_of
from cutlass_backend.kernels.spec import KernelSpec, TileOrder
from cutlass_backend.runtime import abi
from cutlass_backend.runtime.kernel import data_of
from tests.emulator import build
from tests.emulator.errors import EmulationError

__all__ = ["EmulationError", "run"]


class _Tensor(ctypes.Structure):
    """The struct Tensor of machine/machine.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
    )


def _bounds(name: str, tensor: torch.Tensor, writable: bool) -> _Tensor:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return _Tensor(name.encode(), tensor.data_ptr(), span, writable)


def run(
    spec: KernelSpec,
    workload: Workload,
    order: TileOrder,
    arguments: Sequence[Any],
    sm_count: int = 4,
    seed: int = 0,
    edit: tuple[str, str] | None = None,
    geometry: Geometry | None = None,
) -> None:
    """Writes the outputs among `arguments`, which are the operands, the inputs and the outputs, on the CPU.

    `seed` decides the order of threads and copies. `edit` plants a fault: it replaces one text in the source.
    `geometry` is for outputs that are not laid out as the workload would allocate them.
    """
    fusion, geometry = workload.fusion, geometry or geometry_of(workload)
    machine, kernel = build.machine(), build.kernel(spec, edit)
    call = abi.pack_call(geometry, order, sm_count)
    size = machine.cutlass_backend_workspace_bytes(kernel.handle, call)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8)

    first_output = len(arguments) - len(fusion.outputs)
    tensors = [_bounds(f"argument {i}", x, i >= first_output) for i, x in enumerate(arguments) if torch.is_tensor(x)]
    tensors.append(_bounds("the workspace", workspace, True))
    machine.emulator_prepare((_Tensor * len(tensors))(*tensors), len(tensors), ctypes.c_uint64(seed))

    data = data_of(fusion, arguments)
    if geometry.transposed:
        data = [data[position] for position in abi.transposed_order(fusion)]
    packed = abi.data_struct(fusion).pack(0, workspace.data_ptr(), *data)
    if fault := machine.cutlass_backend_launch(kernel.handle, call, packed):
        raise EmulationError(f"{spec.name}: {kernel.explain(fault.decode())}")
