// Adds up the pieces of a tile that was split along K.
//
// Every warp stores its piece's accumulators and counts itself in. The one that arrives last adds all pieces, always
// in the same order, and runs the epilogue. Nobody waits, so this cannot deadlock when two streams share the SMs.
// The warps of a tile that is transposed back need one another's sums, so they count themselves in as one team.
//
// The workspace is not cleared, which would cost a launch. Instead a counter is valid only while it carries a 56-bit
// tag. The first block to find none puts it there, and the last warp to arrive takes it away, so no launch leaves one
// behind.
#pragma once

#include <cutlass_backend/lean/scheduler.cuh>

namespace cutlass_backend::lean {

// A team of one warp. The other kind of team is a Transposer.
struct LoneWarp {
  CB_DEVICE static void meet() { __syncwarp(); }
  CB_DEVICE static bool follow(bool, bool answer) { return __syncwarp(), __any_sync(~0u, answer); }
};

template <class G>
class PartialSums {
  using Counter = unsigned long long;
  using Quad = Select<kSame<typename G::Register, float>, uint4, float4>;

  static constexpr Counter kTag = 0x7fa5c3e9ffb1d7;  // a signalling NaN in both words, which no arithmetic produces
  static constexpr int kQuads = sizeof(typename G::Accumulators) / sizeof(Quad);

 public:
  static constexpr int kBytes = G::kTileWarps * 32 * sizeof(typename G::Accumulators);  // of one block's piece
  static constexpr int kTeams = G::kTransposesBack ? 1 : G::kTileWarps;

  // `warp` counts within the tile.
  CB_DEVICE PartialSums(void* workspace, const Scheduler<G>& scheduler, const Job& job, int warp, int lane)
      : job_(job), is_leader_(warp < kTeams && lane == 0) {
    const Division& division = scheduler.division;
    char* counters = static_cast<char*>(workspace);
    char* partials = counters + division.tail * G::kClusterSize * kCounterBytes;
    counters += ((job.tile - division.whole) * G::kClusterSize + scheduler.rank) * kCounterBytes;
    partials += i64(job.first_partial * G::kClusterSize + scheduler.rank) * kBytes;
    counter_ = reinterpret_cast<Counter*>(counters) + warp;
    quads_ = reinterpret_cast<Quad*>(partials) + warp * kQuads * 32 + lane;
  }

  // By one thread of the block, before this piece is handed in.
  CB_DEVICE void open() const {
    const Counter seen = *static_cast<volatile Counter*>(counter_);
    if (seen >> 8 != kTag) atomicCAS(counter_, seen, kTag << 8);
  }

  // Returns whether this team is the last.
  template <class Team>
  CB_DEVICE bool hand_in(typename G::Accumulators& acc, Team&& team) const {
    Quad* to = piece(job_.piece);
#pragma unroll
    for (int i = 0; i < 4 * kQuads; i += 4) {
      __stcg(to + 8 * i, Quad{value(acc, i), value(acc, i + 1), value(acc, i + 2), value(acc, i + 3)});
    }
    team.meet();
    bool last = false;
    if (is_leader_) {
      Counter before;
      asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter_) : "memory");
      last = (before & 0xff) + 1 == job_.pieces;
      if (last) *static_cast<volatile Counter*>(counter_) = 0;
    }
    return team.follow(is_leader_, last);
  }

  CB_DEVICE void add_up(typename G::Accumulators& acc) const {
    // With two pieces the order makes no difference, so this warp's own stays in its registers.
    const bool of_two = job_.pieces == 2;
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) value(acc, i) = of_two ? value(acc, i) : 0;
    const Quad* from = piece(of_two ? 1 - job_.piece : 0);
#pragma unroll kUnrolled
    for (unsigned left = of_two ? 1 : job_.pieces; left > 0; --left, from += kPieceQuads) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; i += 4) {
        const Quad q = __ldcg(from + 8 * i);
        value(acc, i) += q.x, value(acc, i + 1) += q.y, value(acc, i + 2) += q.z, value(acc, i + 3) += q.w;
      }
    }
  }

 private:
  static constexpr int kUnrolled = kQuads <= 4 ? 4 : 1;  // small pieces are read together
  static constexpr int kPieceQuads = G::kClusterSize * kBytes / sizeof(Quad);

  CB_DEVICE Quad* piece(unsigned index) const { return quads_ + index * kPieceQuads; }
  CB_DEVICE static typename G::Register& value(typename G::Accumulators& acc, int i) {
    return acc[i / (G::kTileN / 2)][i % (G::kTileN / 2)];
  }

  const Job job_;
  const bool is_leader_;
  Counter* counter_;
  Quad* quads_;
};

}  // namespace cutlass_backend::lean
