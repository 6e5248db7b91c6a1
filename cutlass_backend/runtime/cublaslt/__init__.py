"""A fusion as one cuBLASLt call, through nvmath-python's bindings. They are imported only when one is planned.

cuBLASLt's matrices are column-major, so it computes the transpose of the row-major output: `b.T @ a.T`.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cutlass_backend.compat import raw_stream_getter
from cutlass_backend.errors import LaunchError, ToolchainError, UnsupportedError
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Layout
from cutlass_backend.ir.problem import Axis, View, measure, named_views
from cutlass_backend.runtime.cublaslt.recipe import recipe_for
from cutlass_backend.runtime.kernel import Launch

NAME = "cublaslt"

_ALGORITHMS = 8
_MAX_WORKSPACE = 32 * 2**20  # what NVIDIA recommends from Hopper on
_SOME_ADDRESS = 2**32 + ALIGNMENT  # while planning, only its alignment is looked at

# Names in nvmath's CudaDataType, and in its ComputeType by the operands' type.
_TYPES = {
    **{DType.F16: "R_16F", DType.BF16: "R_16BF", DType.F32: "R_32F", DType.F64: "R_64F"},
    **{DType.C64: "C_32F", DType.C128: "C_64F", DType.I8: "R_8I", DType.I32: "R_32I"},
    **{DType.E4M3: "R_8F_E4M3", DType.E5M2: "R_8F_E5M2"},
}
_COMPUTE_TYPES = {DType.F64: "64F", DType.C128: "64F", DType.I8: "32I", DType.F32: "32F_FAST_TF32"}


@dataclass(frozen=True)
class Algorithm:
    """A place in the list that cuBLASLt proposes for a call. It means nothing to another version of the library."""

    rank: int
    version: int


@functools.cache
def bindings() -> Any:
    try:
        from nvmath.bindings import cublasLt

        cublasLt.get_version()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(f"cublaslt needs `pip install 'nvmath-python>=1.1'` ({error})") from None
    return cublasLt


@functools.cache
def _handle(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return bindings().create()


def _data_type(dtype: DType) -> Any:
    from nvmath import CudaDataType

    return CudaDataType[f"CUDA_{_TYPES[dtype]}"]


def _compute_type(operands: DType) -> Any:
    from nvmath.bindings.cublas import ComputeType

    return ComputeType[f"COMPUTE_{_COMPUTE_TYPES.get(operands, '32F')}"]


def _set(setter: Any, target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _column_major(view: View, may_repeat: bool = False) -> bool:
    pitched = view.columns == 1 or view.column.stride >= view.rows or (may_repeat and view.column.stride == 0)
    return (view.rows == 1 or view.row == Axis(1)) and pitched and not (view.column.period or view.batch.period)


class Matmul:
    """The plan for one set of layouts. Raises UnsupportedError if the library has no algorithm for them."""

    def __init__(self, fusion: Fusion, layouts: Sequence[Layout], device: torch.device) -> None:
        self._lt, self._device = bindings(), device
        try:
            self._describe(replace(fusion, swapped=False), layouts)
            with torch.cuda.device(device):
                self._proposals = self._propose()
        except self._lt.cuBLASLtError as error:
            raise UnsupportedError(f"it has no algorithm for these types and strides ({error})") from None
        if not self._proposals:
            raise UnsupportedError("it has no algorithm for these types and strides")
        self.algorithms = [Algorithm(rank, self._lt.get_version()) for rank in range(len(self._proposals))]

    def _describe(self, fusion: Fusion, layouts: Sequence[Layout]) -> None:
        lt, product, result = self._lt, fusion.product, fusion.outputs[0].dtype
        recipe, geometry = recipe_for(fusion), measure(fusion, layouts)
        views, positions = named_views(fusion, geometry), fusion.positions
        (part,), inputs, (output,) = views.parts, views.inputs, views.outputs
        right, left = part.a.data, part.b.data
        self._batch, names = geometry.sizes.batch, lt.MatmulDescAttribute

        # The inputs that the library takes through attributes, and the one that is its C.
        pointers = dict(zip((names.A_SCALE_POINTER, names.B_SCALE_POINTER), recipe.product.scales, strict=False))
        takes_bias = result.is_float and (result is product.a or result.is_half)
        matrices = []
        for term in recipe.addends:
            assert term.input is not None
            view = inputs[term.input]
            is_bias = (view.batch, view.row, view.column, term.factor) == (Axis(), Axis(), Axis(1), 1) and view.aligned
            if is_bias and takes_bias and names.BIAS_POINTER not in pointers:
                pointers[names.BIAS_POINTER] = term.input
            else:
                matrices.append((term.input, term.factor))
        if len(matrices) > 1 or not all(inputs[index].aligned for index in pointers.values()):
            raise UnsupportedError("it adds one matrix and one aligned bias at most, and needs aligned scales")
        source, beta = matrices[0] if matrices else (len(inputs), 0)
        self._pointers = [(attribute, positions.inputs[index]) for attribute, index in pointers.items()]
        # The library's A is our `b`, unless our own geometry is transposed too.
        places, types = positions.parts[0], product.dtypes
        if not geometry.transposed:
            places, types = places.exchanged, types.exchanged
        c_place = (*positions.inputs, *positions.outputs)[source]
        self._places = (places.a.data, places.b.data, c_place, positions.outputs[0])  # of A, B, C and D
        self._factors = torch.tensor([recipe.product.factor, beta], dtype=product.accumulator.native, device="cpu")

        a, b = (view if _column_major(view) else view.transposed for view in (left, right.transposed))
        c, d = [*inputs, output][source].transposed, output.transposed
        if not (all(map(_column_major, (a, b, d))) and _column_major(c, may_repeat=True)):
            raise UnsupportedError("it cannot take these strides")
        dtypes = [types.a.data, types.b.data, result, result]
        self._matrices = [*map(self._matrix, (a, b, c, d), dtypes)]
        self._alignments = [
            ALIGNMENT if v.aligned else t.bytes_for(1) for v, t in zip((a, b, c, d), dtypes, strict=True)
        ]

        self._operation = lt.matmul_desc_create(_compute_type(product.a), _data_type(product.accumulator))
        weakref.finalize(self, lt.matmul_desc_destroy, self._operation)
        epilogue = "_".join(filter(None, [recipe.activation, "BIAS" * (names.BIAS_POINTER in pointers)]))
        attributes = {
            names.TRANSA: ctypes.c_int32(not _column_major(left)),
            names.TRANSB: ctypes.c_int32(not _column_major(right.transposed)),
            names.EPILOGUE: ctypes.c_uint32(lt.Epilogue[epilogue or "DEFAULT"]),
            names.FAST_ACCUM: ctypes.c_int8(product.fast_accumulation),
            **dict.fromkeys(pointers, ctypes.c_void_p(_SOME_ADDRESS)),
        }
        for attribute, value in attributes.items():
            _set(lt.matmul_desc_set_attribute, self._operation, attribute, value)

    def _matrix(self, view: View, dtype: DType) -> Any:
        lt, pitch = self._lt, view.column.stride if view.columns > 1 else view.rows
        matrix = lt.matrix_layout_create(_data_type(dtype), view.rows, view.columns, pitch)
        weakref.finalize(self, lt.matrix_layout_destroy, matrix)
        names = lt.MatrixLayoutAttribute
        _set(lt.matrix_layout_set_attribute, matrix, names.BATCH_COUNT, ctypes.c_int32(self._batch))
        _set(lt.matrix_layout_set_attribute, matrix, names.STRIDED_BATCH_OFFSET, ctypes.c_int64(view.batch.stride))
        return matrix

    def _propose(self) -> list[Any]:
        lt, names = self._lt, self._lt.MatmulPreferenceAttribute
        preference = lt.matmul_preference_create()
        weakref.finalize(self, lt.matmul_preference_destroy, preference)
        wishes: dict[int, Any] = {
            names.MAX_WORKSPACE_BYTES: ctypes.c_uint64(_MAX_WORKSPACE),
            # The other ways to split K round partial sums to the output's type.
            names.REDUCTION_SCHEME_MASK: ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE),
        }
        for letter, alignment in zip("ABCD", self._alignments, strict=True):
            wishes[names[f"MIN_ALIGNMENT_{letter}_BYTES"]] = ctypes.c_uint32(alignment)
        for attribute, value in wishes.items():
            _set(lt.matmul_preference_set_attribute, preference, attribute, value)
        self._results, count = lt.MatmulHeuristicResult(_ALGORITHMS), ctypes.c_int32()
        request = (_handle(self._device), self._operation, *self._matrices, preference, _ALGORITHMS)
        lt.matmul_algo_get_heuristic(*request, self._results.ptr, ctypes.addressof(count))
        proposals = [self._results[rank] for rank in range(count.value)]
        return [each for each in proposals if self._places[2] == self._places[3] or self._reads_another_matrix(each)]

    def _reads_another_matrix(self, proposal: Any) -> bool:
        able, written = ctypes.c_int32(), ctypes.c_size_t()
        attribute = self._lt.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
        answer = (ctypes.addressof(able), ctypes.sizeof(able), ctypes.addressof(written))
        self._lt.matmul_algo_cap_get_attribute(proposal.ptr, attribute, *answer)
        return bool(able.value)

    def bind(self, algorithm: Algorithm | None) -> Launch:
        """An algorithm that is not on this list gives way to the library's favourite."""
        proposal = self._proposals[algorithm.rank if algorithm and algorithm in self.algorithms else 0]
        lt, device, handle, chosen = self._lt, self._device, _handle(self._device), proposal.ptr
        size, alpha, beta = int(proposal.workspace_size), self._factors.data_ptr(), self._factors[1:].data_ptr()
        (a, b, c, d), (in_a, in_b, in_c, in_d) = self._places, self._matrices

        def launch(data: Sequence[Any]) -> None:
            # torch's allocator keeps it from other streams, and from other graphs, until the kernel has run.
            workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
            scratch, stream = (0 if workspace is None else workspace.data_ptr()), _current_stream(device)
            call = (alpha, data[a], in_a, data[b], in_b, beta, data[c], in_c, data[d], in_d, chosen, scratch, size)
            try:
                with _attributes, torch.cuda.device(device.index):
                    for attribute, place in self._pointers:
                        _set(lt.matmul_desc_set_attribute, self._operation, attribute, ctypes.c_void_p(data[place]))
                    lt.matmul(handle, self._operation, *call, stream)
            except lt.cuBLASLtError as error:
                raise LaunchError(f"cuBLASLt could not be launched: {error}") from None

        return launch


_attributes = threading.Lock()  # a call's bias is an attribute of a plan that all threads share


def _current_stream(device: torch.device) -> int:
    return raw_stream_getter()(device.index)
