// What Python hands to a kernel. cutlass_backend/runtime/abi.py packs the same bytes.
#pragma once

#include <cutlass_backend/slots.h>

namespace cutlass_backend {

// Maps an index to an offset in elements. An axis that was flattened from two dimensions has a period:
// index i then lies at (i % period) * stride + (i / period) * outer_stride.
struct Axis {
  long long stride, period, outer_stride;
};

// A is indexed (batch, m, k), B is indexed (batch, n, k), and every other tensor (batch, m, n).
struct View {
  Axis batch, row, column;
  int rows, columns;
};

constexpr int kStreamK = 0;

// The size along which parts are joined is the total of their extents. With groups, the batch counts them, and M and K
// are whole.
struct Work {
  int batch, m, n, k;
  int swizzle;  // the thickness of a band, in tiles: see tile_order.cuh
  int along_n;  // whether the bands run along N, or along M
  int splits;   // the pieces into which each tile of the last wave is cut along K, or kStreamK
  int extents[kMaxParts];
};

// All that stays the same from launch to launch. Only the first `tensors` views exist.
struct Call {
  Work work;
  int sm_count, tensors;
  View views[kMaxTensors];
};

// A tensor's address, or the value of a scalar that is passed as an argument.
union Datum {
  void* pointer;
  double real;
  long long integer;
};

// All that changes from launch to launch.
struct Data {
  void* stream;
  void* workspace;  // uninitialised; only when K is split, or whole rows are reduced
  Datum tensors[kMaxTensors];
};

// One tensor of one launch.
struct Bound {
  Datum datum;
  View view;
};

}  // namespace cutlass_backend
