// Draws dropout's mask ahead of the epilogue, in warpgroups that do nothing else.
//
// Philox takes about 80 cycles of a scheduler for each of a warp's values, and reaches that rate only with several
// warps at once. It needs no accumulator, so it can run behind the main loop. The bits pass through a ring of two
// buffers, with the protocol of the operands' ring: see pipeline.cuh.
#pragma once

#include <cutlass_backend/lean/chunk.cuh>
#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/philox.cuh>

namespace cutlass_backend::lean {

// One bit for each of a consumer thread's values, in the order of its accumulators.
template <class G>
using MaskBits = Values<uint32_t, ceil_div(G::kSlabs * G::kOutputN / 2, 32)>;

// It lies in shared memory.
template <class G>
class Masks {
  static constexpr int kWords = sizeof(MaskBits<G>) / sizeof(uint32_t);
  static constexpr int kBytesInSlab = G::kOutputN / 16;  // a byte is a thread's values in 16 columns

  uint32_t words_[2][G::kTileWarps][kWords][32];
  EmptyBarrier full_[2], empty_[2];

 public:
  using Position = Cursor<2>;

  CB_DEVICE void init() {
    for (int i = 0; i < 2; ++i) full_[i].init(G::kDrawingWarps), empty_[i].init(G::kTileWarps);
  }

  // By each drawing warp, for each of the block's jobs. It draws for one of the tile's warps, perhaps with a partner.
  template <class Mask>
  CB_DEVICE void fill(Position at, const Bound& mask, Origin tile, int warp, int lane) {
    const View& view = mask.view;
    const int reader = warp % G::kTileWarps;
    const i64 seed = Mask::seed(mask);
    empty_[at.stage].wait(at.parity ^ 1);
#pragma unroll 1
    for (unsigned byte = warp / G::kTileWarps; byte < G::kSlabs * kBytesInSlab;
         byte += G::kDrawingWarps / G::kTileWarps) {
      const int row = tile.row + first_row_of<G>(reader) + byte / kBytesInSlab * kSlabM;
      if (row >= view.rows) break;
      const int column = tile.column + byte % kBytesInSlab * 16;
      const unsigned first = Mask::offset(view, tile.batch, row + pair_row(0, lane), column + pair_column(0, lane));
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        bits |= Mask::draw(seed, first + Mask::offset(view, 0, pair_row(i / 2, 0), pair_column(i / 2, 0) + i % 2)) << i;
      }
      reinterpret_cast<u8*>(&words_[at.stage][reader][byte / 4][lane])[byte % 4] = bits;
    }
    __syncwarp();
    if (lane == 0) full_[at.stage].arrive();
  }

  // By each of the job's warps.
  CB_DEVICE void take(Position at, MaskBits<G>& bits, int warp, int lane) {
    full_[at.stage].wait(at.parity);
#pragma unroll
    for (int i = 0; i < kWords; ++i) bits[i] = words_[at.stage][warp % G::kTileWarps][i][lane];
    __syncwarp();
    if (lane == 0) empty_[at.stage].arrive();
  }
};

}  // namespace cutlass_backend::lean
