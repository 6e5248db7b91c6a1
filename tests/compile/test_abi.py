"""Python and C++ agree on the bytes of a call."""

import subprocess

from cutlass_backend.codegen import slots
from cutlass_backend.codegen.render import INCLUDE
from cutlass_backend.ir.dtypes import DType
from cutlass_backend.ir.problem import geometry_of
from cutlass_backend.ir.product import Form, Product
from cutlass_backend.kernels.spec import TileOrder
from cutlass_backend.runtime import abi
from tests.support import samples

READER = r"""
#include <cutlass_backend/abi.h>
#include <cstdio>
using namespace cutlass_backend;

int main() {
  Call call{};
  std::fread(&call, 1, sizeof call, stdin);
  const Work& w = call.work;
  std::printf("%d %dx%dx%d, order %d %d %d, ", w.batch, w.m, w.n, w.k, w.swizzle, w.along_n, w.splits);
  std::printf("extents %d %d %d, %d SMs, %d tensors", w.extents[0], w.extents[1], w.extents[2], call.sm_count,
              call.tensors);
  for (const View& v : {call.views[kA], call.views[kB], call.views[kOperands + kB], call.views[call.tensors - 1]}) {
    std::printf("; %dx%d by %lld %lld", v.rows, v.columns, v.row.stride, v.column.stride);
  }
}
"""


def test_the_header_of_slots_is_current():
    assert (INCLUDE / "cutlass_backend/slots.h").read_text() == slots.header()


def test_cpp_reads_the_call_that_python_packs(tmp_path):
    build = ["g++", "-std=c++17", "-w", "-include", "initializer_list", f"-I{INCLUDE}", "-xc++", "-"]
    subprocess.run([*build, "-o", tmp_path / "reader"], input=READER.encode(), check=True)
    workload = samples.workload(Product(DType.BF16, DType.BF16, Form.SIBLINGS, 2), (300, 208, 336), "tt", padded=False)
    packed = abi.pack_call(geometry_of(workload), TileOrder(4, True, 3), 132)
    assert subprocess.check_output([tmp_path / "reader"], input=packed).decode().split("; ") == [
        "1 300x496x336, order 4 1 3, extents 208 288 0, 132 SMs, 8 tensors",
        "300x336 by 336 1",
        "208x336 by 1 208",
        "288x336 by 1 288",
        "300x288 by 288 1",
    ]
