// Adds up the pieces of a tile that was split along K.
//
// Every warp stores its piece's accumulators and counts itself in. The one that arrives last adds all pieces, always
// in the same order, and runs the epilogue. Nobody waits, so this cannot deadlock when two streams share the SMs.
//
// The workspace is not cleared, which would cost a launch. Instead a counter is valid only while it carries a 56-bit
// tag. The first warp to find none puts it there, and the last to arrive takes it away, so no launch leaves one behind.
#pragma once

#include <cutlass_backend/lean/scheduler.cuh>

namespace cutlass_backend::lean {

template <class G>
class PartialSums {
  using Counter = unsigned long long;
  using Quad = Select<kSame<typename G::Register, float>, uint4, float4>;

  static constexpr Counter kTag = 0x7fa5c3e9ffb1d7;  // a signalling NaN in both words, which no arithmetic produces
  static constexpr int kQuads = sizeof(typename G::Accumulators) / sizeof(Quad);

 public:
  static constexpr int kBytes = G::kTileWarps * 32 * sizeof(typename G::Accumulators);  // of one block's piece

  // `warp` counts within the tile.
  CB_DEVICE PartialSums(void* workspace, const Scheduler<G>& scheduler, const Job& job, int warp, int lane)
      : job_(job), lane_(lane) {
    const Division& division = scheduler.division;
    char* counters = static_cast<char*>(workspace);
    char* partials = counters + division.tail * G::kClusterSize * kCounterBytes;
    counters += ((job.tile - division.whole) * G::kClusterSize + scheduler.rank) * kCounterBytes;
    partials += i64(job.first_partial * G::kClusterSize + scheduler.rank) * kBytes;
    counter_ = reinterpret_cast<Counter*>(counters) + warp;
    quads_ = reinterpret_cast<Quad*>(partials) + warp * kQuads * 32 + lane;
  }

  // Before the main loop, while the first operands are still on their way.
  CB_DEVICE void open() const {
    if (lane_ == 0) {
      const Counter seen = *static_cast<volatile Counter*>(counter_);
      if (seen >> 8 != kTag) atomicCAS(counter_, seen, kTag << 8);
    }
    __syncwarp();
  }

  // Returns whether this warp is the last.
  CB_DEVICE bool hand_in(const typename G::Accumulators& acc) const {
    Quad* to = piece(job_.piece);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto* v = &acc[i / (G::kTileN / 8)][i % (G::kTileN / 8) * 4];
      __stcg(to + 32 * i, Quad{v[0], v[1], v[2], v[3]});
    }
    __syncwarp();
    bool last = false;
    if (lane_ == 0) {
      Counter before;
      asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter_) : "memory");
      last = (before & 0xff) + 1 == job_.pieces;
      if (last) *static_cast<volatile Counter*>(counter_) = 0;
    }
    __syncwarp();
    return __any_sync(~0u, last);
  }

  CB_DEVICE void add_up(typename G::Accumulators& acc) const {
    // With two pieces the order makes no difference, so this warp's own stays in its registers.
    const bool of_two = job_.pieces == 2;
    take(acc, of_two ? 1 - job_.piece : 0, of_two);
#pragma unroll kUnrolled
    for (unsigned index = of_two ? 2 : 1; index < job_.pieces; ++index) take(acc, index, true);
  }

 private:
  static constexpr int kUnrolled = kQuads <= 4 ? 4 : 1;  // small pieces are read together

  CB_DEVICE Quad* piece(unsigned index) const { return quads_ + index * (G::kClusterSize * kBytes / sizeof(Quad)); }

  CB_DEVICE void take(typename G::Accumulators& acc, unsigned index, bool add) const {
    const Quad* from = piece(index);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      auto* v = &acc[i / (G::kTileN / 8)][i % (G::kTileN / 8) * 4];
      const Quad q = __ldcg(from + 32 * i);
      v[0] = add ? v[0] + q.x : q.x, v[1] = add ? v[1] + q.y : q.y;
      v[2] = add ? v[2] + q.z : q.z, v[3] = add ? v[3] + q.w : q.w;
    }
  }

  const Job job_;
  const int lane_;
  Counter* counter_;
  Quad* quads_;
};

}  // namespace cutlass_backend::lean
