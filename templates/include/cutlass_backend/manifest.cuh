// The contract between a kernel that has no host code (NVRTC emits none) and the shared launcher.
// The kernel exports a Manifest, and the launcher fills its Params accordingly.
#pragma once

#include <cutlass_backend/abi.h>

namespace cutlass_backend {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
constexpr bool kCanWaitForPrevious = true;
#else
constexpr bool kCanWaitForPrevious = false;
#endif

// TMA keeps to a tensor's edges, but knows nothing of a group's. So a matrix may be described as a *window* of as many
// lines as its box has, with a third coordinate that slides the window along the matrix. A box that is placed partly
// outside the window loses those lines: a load fills them with zeros, and a store leaves them out.
//   kFrom   At slide s the window starts with line s. This cuts a box's first lines, but a store cannot start outside.
//   kUntil  It ends just before line s. This cuts the last lines, but puts the map's address before the matrix, which
//           is known to be harmless only for stores.
enum class Window { kNone, kFrom, kUntil };

// The piece of a tensor that one TMA instruction moves. Its contiguous side is also the swizzle's width.
struct Box {
  int element_bytes;  // 0: the tensor is not read by TMA
  int rows, columns;
  int column_major;
  int trims;  // whether it has no more rows than the tensor
  int tf32;   // whether fp32 elements are rounded to TF32 on the way
  Window window;
};

struct Manifest {
  int threads, shared_bytes, cluster_size, blocks_per_sm;
  int cluster_m, cluster_n, tile_k;  // what a cluster computes in one step; it counts both gated products
  int partial_bytes;                 // of one block's accumulators; 0 if the kernel cannot split K
  Form form;
  int waits = kCanWaitForPrevious;  // whether wait_for_previous_kernel() works, on the card it was built for
  int ragged_rows = false;          // if so, only the kernel can count the tiles
  int joins_rows = false;           // whether a gate's or siblings' parts are joined along M, and not along N
  int adapter_steps = 0;            // that each tile takes beyond those of K
  int row_width = 0;                // the only N that it takes, if it reduces whole rows: see lean/exchange.cuh
  int exchange_bytes = 0;           // that it then needs in the workspace for every kExchangeRows rows
  Box boxes[kMaxTensors] = {};
};

// The clusters' tiles. The first `whole` are each computed in one go. Those of the `tail`, too few to fill a wave, are
// cut along K into pieces of `span` steps: under split-K each on its own, into `pieces`; under stream-K (no `pieces`)
// laid end to end, so that a piece may run on into the next tile.
struct Division {
  unsigned rows, columns, steps;
  unsigned whole, tail, span, pieces;
};

// The workspace starts with this much for each block's tile in the tail. The partial sums follow.
constexpr int kCounterBytes = 128;

// The launcher fills the workspace of an exchange with a signalling NaN, which no arithmetic produces.
constexpr int kExchangeRows = 16;
constexpr unsigned kNotYet = 0xffa5c3e9;

// A tensor map if the tensor has a box, and a Bound if not.
struct alignas(64) Slot {
  Bound bound;
};
static_assert(sizeof(Slot) == 128);

// Where a K-major operand lies, for threads that read it without its tensor map.
struct Lines {
  const void* first;
  long long pitch;  // in elements
};

template <int Tensors>
struct Params {
  Work work;
  Division division;
  void* workspace;
  Lines operands[kOperands];  // of the first part
  Slot slots[Tensors];
};

// Programmatic dependent launch: a kernel may start while the one before it is still running, and must call this
// before it touches global memory.
#ifdef __CUDACC__
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kCanWaitForPrevious) asm volatile("griddepcontrol.wait;" ::: "memory");
}
__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (kCanWaitForPrevious) asm volatile("griddepcontrol.launch_dependents;");
}
#endif

}  // namespace cutlass_backend
