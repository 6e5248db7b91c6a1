// The contract between a kernel that has no host code (NVRTC emits none) and the shared launcher.
// The kernel exports a Manifest, and the launcher fills its Params accordingly.
#pragma once

#include <cutlass_backend/abi.h>

namespace cutlass_backend {

// The piece of a tensor that one TMA instruction moves. Its contiguous side is also the swizzle's width.
struct Box {
  int element_bytes;  // 0: the tensor is not read by TMA
  int rows, columns;
  int column_major;
};

struct Manifest {
  int threads, shared_bytes, cluster_size, blocks_per_sm;
  int cluster_m, cluster_n;  // the part of the output that a cluster computes at a time
  Box boxes[kMaxTensors];
};

// A tensor map if the tensor has a box, and a Bound if not.
struct alignas(64) Slot {
  Bound bound;
};
static_assert(sizeof(Slot) == 128);

template <int Tensors>
struct Params {
  Work work;
  Slot slots[Tensors];
};

// Programmatic dependent launch: a kernel may start while the one before it is still running, and must call this
// before it touches global memory.
#ifdef __CUDACC__
__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#endif

}  // namespace cutlass_backend
