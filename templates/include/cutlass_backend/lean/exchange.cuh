// Lets the tiles that share rows reduce them together, as a norm needs.
//
// After a pass over its strip, each warp writes its partial results to the workspace, and reads those of all tiles in
// the row. Every tile combines them in the same order, and so gets the same bits. A place in the workspace is written
// once, and holds kNotYet until then. So a value is its own flag, and needs no fence.
//
// Here blocks do wait for one another. The launcher makes the grid a multiple of the tiles in a row, so the same
// neighbouring blocks always share a row. Blocks start in order, so those of the first rows can always finish, even if
// another stream holds some of the SMs.
#pragma once

#include <cutlass_backend/lean/chunk.cuh>

namespace cutlass_backend::lean {

// A warp's view of the workspace, for rows that are `Width` wide and have `Reductions` results each.
template <class G, int Width, int Reductions>
class Exchange {
  using Pair = unsigned long long;  // the partial results for a thread's two rows
  static constexpr int kTiles = ceil_div(Width, G::kOutputN), kPairs = kExchangeRows / 2;
  static_assert(kExchangeRows == kChunkM);

 public:
  static constexpr int kBytes = Reductions * kTiles * kPairs * sizeof(Pair);

  CB_DEVICE Exchange(void* workspace, const Strip<G>& strip) : strip_(strip) {
    const i64 chunks_above = i64(strip.origin.batch) * ceil_div(strip.m, kChunkM) + strip.origin.row / kChunkM;
    first_ = static_cast<Pair*>(workspace) + chunks_above * (kBytes / sizeof(Pair)) + strip.lane / 4;
  }

  // All four lanes of a row have the same values.
  CB_DEVICE void publish(int reduction, int slab, const float (&rows)[2]) const {
    if (!is_inside(slab) || strip_.lane % 4) return;
    *place(reduction, slab, strip_.origin.column / G::kOutputN) =
        Pair(__float_as_uint(rows[1])) << 32 | __float_as_uint(rows[0]);
  }

  // Each of a row's four lanes combines every fourth tile. Returns whether all of this lane's have arrived.
  template <class Combiner>
  CB_DEVICE bool collect(int reduction, int slab, float (&rows)[2]) const {
    bool have_arrived = true;
    rows[0] = rows[1] = Combiner::identity();
#pragma unroll
    for (int first = 0; first < kTiles; first += 4) {
      const int tile = first + strip_.lane % 4;
      if (!is_inside(slab) || (first + 4 > kTiles && tile >= kTiles)) continue;
      const Pair pair = *place(reduction, slab, tile);
      have_arrived &= unsigned(pair) != kNotYet;
      rows[0] = Combiner::combine(rows[0], __uint_as_float(pair));
      rows[1] = Combiner::combine(rows[1], __uint_as_float(pair >> 32));
    }
    return have_arrived;
  }

  // Calls `collect_all` until it returns true in every lane. After about a minute, an abort is better than a hang.
  template <class CollectAll>
  CB_DEVICE static void wait(CollectAll collect_all) {
#pragma unroll 1
    for (int tries = 0; __any_sync(~0u, !collect_all()); ++tries) {
      if (tries == 1 << 26) __trap();
      __nanosleep(40);
    }
  }

 private:
  CB_DEVICE bool is_inside(int slab) const {
    return strip_.origin.row + slab * kSlabM < strip_.m && strip_.origin.column < Width;
  }
  CB_DEVICE volatile Pair* place(int reduction, int slab, int tile) const {
    return first_ + ((slab * kSlabM / kChunkM * Reductions + reduction) * kTiles + tile) * kPairs;
  }

  const Strip<G>& strip_;
  Pair* first_;
};

}  // namespace cutlass_backend::lean
