// Transposes a tile back, between the main loop and the epilogue.
//
// Narrow weights must be A, so such a kernel computes the transposed GEMM, and a token's values are spread over all of
// the tile's warps. An epilogue that reads across columns, reduces them, or stores a row in a cache needs them in one.
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::lean {

// The tile as the epilogue then sees it. Each of the first warps has 16 tokens, and a gate's products lie side by side.
template <class G>
struct TransposedBack : G {
  static constexpr bool kJoinsRows = false;
  static constexpr int kEpilogueWarps = G::kTileN / kChunkM;
  static constexpr int kOutputN = G::kOutputM, kSlabs = 1, kChunks = kOutputN / G::kChunkN;
  using Accumulators = float[1][G::kTileM / 2];
};

// It lies in shared memory. All of the tile's warps call its functions together.
template <class G>
class Transposer {
  using Transposed = typename TransposedBack<G>::Accumulators;

  alignas(16) float lines_[G::kTileN][kSlabM + 4];  // one slab's columns; the padding spreads a warp over all banks
  int vote_;

 public:
  CB_DEVICE static void meet() { cutlass::arch::NamedBarrier::sync(32 * G::kTileWarps, 0u); }

  // Gives every thread the leader's answer. They must meet between two calls.
  CB_DEVICE bool follow(bool is_leader, bool answer) {
    if (is_leader) vote_ = answer;
    meet();
    return vote_;
  }

  CB_DEVICE void transpose(const typename G::Accumulators& from, Transposed& to, int warp, int lane) {
    static_assert(TransposedBack<G>::kEpilogueWarps <= G::kTileWarps && !G::kPingPong);
    constexpr int kSlabsOfProduct = G::kOutputM / kSlabM;
#pragma unroll
    for (int slab = 0; slab < G::kTileM / kSlabM; ++slab) {
      const int product = slab / kSlabsOfProduct, owner = slab % kSlabsOfProduct / G::kSlabs;
      meet();
      if (warp / 4 == owner) write(from[product * G::kSlabs + slab % G::kSlabs], warp % 4 * kChunkM, lane);
      meet();
      read(to[0] + slab * kSlabM / 2, warp * kChunkM % G::kTileN, lane);
    }
  }

 private:
  CB_DEVICE void write(const typename G::Slab& values, int first_row, int lane) {
#pragma unroll
    for (int i = 0; i < G::kTileN / 2; ++i) {
      lines_[pair_column(i / 2, lane) + i % 2][first_row + pair_row(i / 2, lane)] = values[i];
    }
  }

  CB_DEVICE void read(float* values, int first_line, int lane) const {
#pragma unroll
    for (int pair = 0; pair < kSlabM / 4; ++pair) {
      const float* const line = lines_[first_line + pair_row(pair, lane)];
      const float2 both = *reinterpret_cast<const float2*>(line + pair_column(pair, lane));
      values[2 * pair] = both.x, values[2 * pair + 1] = both.y;
    }
  }
};

}  // namespace cutlass_backend::lean
