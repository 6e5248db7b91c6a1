// Finishes a deferred norm: scales the product by one factor for each row of the operand. See Norm in ir/product.py.
//
// The producer's idle warps add up each tile's partial sums of squares while the consumers multiply. The factors pass
// through a ring of two buffers, with the protocol of the operands' ring: see pipeline.cuh.
#pragma once

#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::lean {

// It lies in shared memory.
template <class G>
class RowScales {
  static constexpr bool kOfA = G::kDeferred == kA;
  static constexpr int kRows = kOfA ? G::kOutputM : G::kOutputN;
  static constexpr int kTogether = 16;  // loads of one lane

  EmptyBarrier full_[2], empty_[2];
  float factors_[2][kRows];

 public:
  using Position = Cursor<2>;

  CB_DEVICE void init() {
    for (int i = 0; i < 2; ++i) full_[i].init(IdleWarps<G>::kCount), empty_[i].init(G::kTileWarps);
  }

  // By each idle warp, for each of the block's jobs.
  CB_DEVICE void fill(Position at, const Bound& squares, Origin tile, int k, int warp, int lane) {
    const int first = kOfA ? tile.row : tile.column, rows = min(squares.view.rows - first, kRows);
    empty_[at.stage].wait(at.parity ^ 1);
#pragma unroll 1
    for (int row = 32 * IdleWarps<G>::rank(warp) + lane; row < rows; row += 32 * IdleWarps<G>::kCount) {
      factors_[at.stage][row] = rsqrtf(total(squares, first + row) / k + __uint_as_float(G::kEpsilonBits));
    }
    __syncwarp();
    if (lane == 0) full_[at.stage].arrive();
  }

  // By each of the job's warps, whose 16 rows of each slab start at `first_row` of the tile.
  CB_DEVICE void apply(Position at, typename G::Accumulators& acc, int first_row, int lane) {
    full_[at.stage].wait(at.parity);
#pragma unroll
    for (int slab = 0; slab < G::kAllSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < G::kTileN / 2; ++i) {
        const int row = first_row + slab * kSlabM + pair_row(i / 2, lane);
        acc[slab][i] *= factors_[at.stage][kOfA ? row : pair_column(i / 2, lane) + i % 2];
      }
    }
    __syncwarp();
    if (lane == 0) empty_[at.stage].arrive();
  }

 private:
  CB_DEVICE static float total(const Bound& squares, int row) {
    const float* next = static_cast<const float*>(squares.datum.pointer) + row * squares.view.row.stride;
    float sum = 0;
#pragma unroll 1
    for (int left = squares.view.columns; left > 0; left -= kTogether) {
      float loaded[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i, next += squares.view.column.stride) loaded[i] = i < left ? __ldcg(next) : 0.f;
#pragma unroll
      for (const float each : loaded) sum += each;
    }
    return sum;
  }
};

}  // namespace cutlass_backend::lean
