"""The C++ for one fused GEMM: the launcher, the cubins, and a function that the wrapper calls with tensors."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_backend import serial
from cutlass_backend.codegen.render import flatten, render_template
from cutlass_backend.compat import unset_fake_temporarily
from cutlass_backend.errors import LaunchError
from cutlass_backend.inductor.native.polynomials import cpp, formula_of
from cutlass_backend.inductor.native.signature import Signature
from cutlass_backend.inductor.native.table import Table
from cutlass_backend.ir.fusion import ALIGNMENT, Fusion, Half, Layout
from cutlass_backend.ir.operands import Arguments
from cutlass_backend.ir.problem import MAX_ELEMENTS, MAX_SIZE
from cutlass_backend.ir.product import Ragged
from cutlass_backend.jit.cache import Cache, Kind
from cutlass_backend.kernels.spec import Binary, TileOrder
from cutlass_backend.options import Options
from cutlass_backend.runtime import abi, kernel

_SYSTEM_INCLUDE = re.compile(r"^#include <.+>\n", re.MULTILINE)
_BYTES_IN_A_LINE = 1024


@dataclass(frozen=True)
class Function:
    """It takes the operands and inputs, the tensors that hold the outputs, and `sizes`."""

    name: str
    blocks: tuple[str, ...]  # its source, last, and what that needs. Other functions may have the same blocks
    sizes: tuple[Any, ...]  # in the graph's symbols


def _block(name: str, source: str) -> str:
    """Two packages in one process share no symbol of ours, and one wrapper may hold a block twice."""
    includes = "".join(dict.fromkeys(_SYSTEM_INCLUDE.findall(source)))
    body = _SYSTEM_INCLUDE.sub("", source)
    return f"#ifndef {name.upper()}\n#define {name.upper()}\n{includes}namespace {{\n{body}\n}}\n#endif\n"


@functools.cache
def _launcher() -> str:
    limits = f"constexpr long long kMaxSize = {MAX_SIZE}, kMaxElements = {MAX_ELEMENTS}, kAlignment = {ALIGNMENT};"
    source = flatten("#include <cutlass_backend/host/invocation.h>")
    return _block("cutlass_backend_launcher", f"namespace cutlass_backend {{\n{limits}\n}}\n{source}")


def _literal(content: bytes) -> str:
    """Every byte is escaped, so none can end the string, in C++ or in the Python that `cpp_wrapper` puts around it."""
    lines = (content[start : start + _BYTES_IN_A_LINE] for start in range(0, len(content), _BYTES_IN_A_LINE))
    return "\n".join('"' + "".join(f"\\{byte:o}" for byte in line) + '"' for line in lines)


def _symbol(binary: Binary) -> str:
    return "cutlass_backend_kernel_" + serial.digest(binary.key)[:16]


def _cubin(binary: Binary, options: Options) -> str:
    image = Cache(options.cache_dir).read(Kind.BINARY, kernel.obtain(binary, options).key)
    if image is None:
        raise LaunchError(f"{binary.spec.name} is missing from the cache at {options.cache_dir}")
    symbol, name = _symbol(binary), binary.spec.name
    cubin = f"alignas(16) const char {symbol}_cubin[] =\n{_literal(image)};"
    return _block(symbol, f'{cubin}\ncutlass_backend::Embedded {symbol}("{name}", {symbol}_cubin);')


def _number(number: int) -> str:
    return cpp(formula_of(number))


def _field(code: str, number: int) -> str:
    """`code` is the field's type for Python's `struct`. Those of 32 bits that vary are sizes."""
    return f"checked_size({_number(number)})" if code == "i" and formula_of(number).free_symbols else _number(number)


def _type_code(dtype: torch.dtype) -> int:
    """Its number in C++, which stored models rely on too. The C interface lacks names for the newest types."""
    with unset_fake_temporarily():
        code: int = torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="cpu"))
    return code


def _inputs(fusion: Fusion, layouts: tuple[Layout, ...]) -> list[dict[str, Any]]:
    named = Arguments((fusion.product.dtypes,) * fusion.product.parts, tuple(read.dtype for read in fusion.inputs))
    by_value = [False] * fusion.product.tensor_count + [read.by_value for read in fusion.inputs]
    return [
        {
            "number_type": ("double" if dtype.is_float else "long long") if is_number else None,
            "dtype": _type_code(dtype.native),
            "shape": [*map(_number, layout.shape)],
            "strides": [*map(_number, layout.strides)],
            "aligned": layout.aligned,
        }
        for dtype, layout, is_number in zip(named.flat(), layouts, by_value, strict=True)
    ]


def _outputs(fusion: Fusion, layouts: tuple[Layout, ...]) -> list[dict[str, Any]]:
    """Where each output starts: in which tensor, and at which byte. Two halves share a tensor."""
    outputs, tensor = [], -1
    for output, layout in zip(fusion.outputs, layouts, strict=True):
        is_right = output.half is Half.RIGHT
        tensor += not is_right
        offset = layout.shape[-1] * output.dtype.native.itemsize if is_right else 0
        outputs.append({"tensor": tensor, "offset": _number(offset), "elements": _number(math.prod(layout.shape))})
    return outputs


@functools.cache
def function(signature: Signature, table: Table, options: Options, carveout: int) -> Function:
    fusion, workload, geometry = signature.fusion, signature.traced, signature.geometry
    sizes, ragged = geometry.whole or geometry.sizes, fusion.product.ragged
    positions = range(len(workload.layouts) + len(fusion.outputs))
    rows = sizes.m + 8 * sizes.batch if ragged is Ragged.ROWS else sizes.batch * (sizes.m + 7)
    text = render_template(
        "invocation.cpp.j2",
        inputs=_inputs(fusion, workload.layouts),
        outputs=_outputs(fusion, workload.output_layouts),
        variables=[name for name, _ in signature.example],
        rows=[(min(row.up_to, 2.0**127), _symbol(row.binary), row.order) for row in table.rows],
        fields=[_field(*field) for field in abi.call_fields(geometry, TileOrder(), 0)],
        order=abi.transposed_order(fusion) if geometry.transposed else positions,
        # The table's sizes are those of one group.
        volume=[_number(size) for size in (1 if ragged else sizes.batch, sizes.m, sizes.n, sizes.k)],
        elements=_number(rows * (sizes.n + 7)),
        carveout=carveout,
    )
    name = "cutlass_backend_" + serial.digest(text)[:16]
    cubins = [_cubin(binary, options) for binary in dict.fromkeys(row.binary for row in table.rows)]
    return Function(name, (_launcher(), *cubins, _block(name, f"void {name}{text}")), signature.meanings)
