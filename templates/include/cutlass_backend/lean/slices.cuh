// Adds up the consumers' sums under sliced-K, where each has taken every so many of one tile's steps.
//
// A lone consumer that widens its operand spends half of its time waiting, and a few rows give too few tiles to put a
// second beside it. Split-K would, but its exchange goes through global memory.
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>

namespace cutlass_backend::lean {

// It lies in shared memory.
template <class G>
class SliceSums {
  static constexpr int kValues = G::kTileN / 2;

  float sums_[G::kSlices > 1 ? G::kSlices - 1 : 1][G::kAllSlabs][kValues][128];

  CB_DEVICE static void meet() { cutlass::arch::NamedBarrier::sync(32 * G::kConsumerWarps, 1u); }

 public:
  // By all consumers. The first ends up with the total.
  CB_DEVICE void add_up(typename G::Accumulators& acc, int slice) {
    const int thread = threadIdx.x % 128;
    meet();  // the first has read the last tile's sums
    if (slice > 0) {
#pragma unroll
      for (int i = 0; i < G::kAllSlabs * kValues; ++i) {
        sums_[slice - 1][i / kValues][i % kValues][thread] = acc[i / kValues][i % kValues];
      }
    }
    meet();
    if (slice > 0) return;
#pragma unroll
    for (const auto& other : sums_) {
#pragma unroll
      for (int i = 0; i < G::kAllSlabs * kValues; ++i)
        acc[i / kValues][i % kValues] += other[i / kValues][i % kValues][thread];
    }
  }
};

}  // namespace cutlass_backend::lean
