// Multiplies the ring's stages by WGMMA. One consumer warpgroup runs it.
#pragma once

#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/lean/widening.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::lean {

template <class G>
class Mainloop {
  using A = typename Stage<G>::PlainA;  // for its descriptors, which a widened A does not use
  using B = typename Stage<G>::B;
  using Accumulators = typename G::Accumulators;
  using Slab = typename G::Slab;
  using Scales = StageScales<G>;

  static constexpr int kMmaK = 32 / sizeof(typename G::B);

  static_assert(!G::kPingPong || !(G::kWidensA || G::kPromotes));

  // `near_end` comes a few microseconds early: longer than a read from memory takes, shorter than a line lasts in L2.
  static constexpr int kLead = 12;

 public:
  // The warp's 16 rows of each slab start at `first_row` of the tile.
  CB_DEVICE Mainloop(Pipeline<G>& pipeline, char* stages, const uint32_t* scales, int first_row, int lane)
      : pipeline_(pipeline), stages_(stages), scales_(scales), first_row_(first_row), lane_(lane) {}

  // Passes over the other consumer's job.
  CB_DEVICE void skip(int steps) { at_.skip(steps); }

  // `terms` are those of the tile's group. `all_issued` is called as soon as the tensor cores may be given other work.
  template <class NearEnd, class AllIssued>
  CB_DEVICE void run(int steps, Span terms, Accumulators& acc, NearEnd near_end, AllIssued all_issued) {
    const int signal_step = max(steps - kLead, 0);
    const auto signal = [&](int step) {
      if (step == signal_step) near_end();
    };
    if constexpr (G::kSlices > 1) {
      run_slice(steps, acc);
    } else if constexpr (G::kWidensA) {
      run_widening(steps, acc, signal);
    } else if constexpr (G::kPromotes) {
      run_promoting(steps, terms, acc, signal);
    } else {
      run_plain(steps, acc, signal, all_issued);
    }
#pragma unroll
    for (Slab& slab : acc) fence(slab);
  }

 private:
  // One step's WGMMAs stay in flight while the next step's are issued, so the tensor cores never wait for us.
  template <class Signal, class AllIssued>
  CB_DEVICE void run_plain(int steps, Accumulators& acc, Signal signal, AllIssued all_issued) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.next()) {
      pipeline_.wait(at_);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4 * G::kSlabs; ++i) {
        const int slab = i % G::kSlabs, k = i / G::kSlabs * kMmaK;
        multiply(acc[slab], step > 0 || k > 0, a(slab, k), b(k));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      pipeline_.release(previous, lane_, step > 0);
      previous = at_.stage;
      signal(step);
    }
    all_issued();
    cute::warpgroup_wait<0>();
    pipeline_.release(previous, lane_);
  }

  // FP8 tensor cores keep 22 bits of a sum. So each step starts from zero, and is then *promoted*: added to the total
  // in fp32, times any block scales. Meanwhile the tile's other consumers keep the tensor cores busy.
  template <class Signal>
  CB_DEVICE void run_promoting(int steps, Span terms, Accumulators& acc, Signal signal) {
#pragma unroll
    for (Slab& slab : acc) clear(slab);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.next()) {
      pipeline_.wait(at_);
      if constexpr (G::kClearsTerms) {
        const int k = (terms.start / G::kTileK + step) * G::kTileK;
        if (k < terms.start || k + G::kTileK > terms.end) keep_only({terms.start - k, terms.end - k});
      }
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        const bool is_last = slab + 1 == G::kSlabs;
        Slab partial;
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < G::kTileK; k += kMmaK) multiply(partial, k > 0, a(slab, k), b(k));
        cute::warpgroup_commit_batch();
        const Factors<G> factors(stage_scales(), first_row_ + slab * kSlabM, lane_);
        cute::warpgroup_wait<0>();
        if (is_last && Factors<G>::kInRegisters) pipeline_.release(at_.stage, lane_);
        fence(partial);
#pragma unroll
        for (int i = 0; i < G::kTileN / 2; ++i) acc[slab][i] += partial[i] * factors[i];
        fence(acc[slab]);
        if (is_last && !Factors<G>::kInRegisters) __syncwarp(), pipeline_.release(at_.stage, lane_);
      }
      signal(step);
    }
    if (G::kGrouped && terms.start == terms.end) {  // its scales may be anything, so its zeros will not do
#pragma unroll
      for (Slab& slab : acc) clear(slab);
    }
  }

  // By all consumers, where a group starts or ends within the stage: clears the other terms of both operands.
  CB_DEVICE void keep_only(Span terms) const {
    constexpr int kThreads = 32 * G::kConsumerWarps;
    const auto words = reinterpret_cast<uint32_t*>(stages_ + at_.stage * Stage<G>::kBytes);
#pragma unroll 1
    for (int i = threadIdx.x - 128; i < Stage<G>::kBytes / 4; i += kThreads) {
      const int first = 4 * (i % 32 ^ i / 32 % 8 * 4);  // this undoes the swizzle
      const auto bytes_before = [&](int term) { return uint32_t((1ull << 8 * min(max(term - first, 0), 4)) - 1); };
      words[i] &= bytes_before(terms.end) & ~bytes_before(terms.start);
    }
    cute::tma_store_fence();  // WGMMA reads shared memory as TMA does
    cutlass::arch::NamedBarrier::sync(kThreads, 0u);
  }

  // While the WGMMAs of one half of a step run, the registers for the other half are filled.
  template <class Signal>
  CB_DEVICE void run_widening(int steps, Accumulators& acc, Signal signal) {
    constexpr int kMmas = G::kTileK / kMmaK / 2;
    const Widener<G> widener{first_row_, lane_};
    HalfStep<G> words[2];
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.template next<G::kSlices>()) {
      pipeline_.wait(at_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        widener.widen(stages_ + at_.stage * Stage<G>::kBytes, stage_scales(), half, words[half]);
#pragma unroll
        for (int i = 0; i < 4 * kMmas * G::kAllSlabs; ++i) {
          cute::warpgroup_fence_operand(words[half][i / 4 / kMmas][i / 4 % kMmas][i % 4]);
        }
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kMmas * G::kAllSlabs; ++i) {
          const int slab = i % G::kAllSlabs, k = (half * kMmas + i / G::kAllSlabs) * kMmaK;
          const uint32_t* w = words[half][slab][i / G::kAllSlabs];
          multiply(acc[slab], step > 0 || k > 0, w[0], w[1], w[2], w[3], b(k));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (half == 0) pipeline_.release(previous, lane_, step > 0);
      }
      previous = at_.stage;
      signal(step);
    }
    cute::warpgroup_wait<0>();
    pipeline_.release(previous, lane_);
  }

  // Takes those of the job's steps that are in this consumer's stages.
  CB_DEVICE void run_slice(int steps, Accumulators& acc) {
    const int slice = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0), first = (slice + G::kStages - at_.stage) % G::kSlices;
    auto end = at_;
    end.skip(steps), at_.skip(first);
#pragma unroll
    for (Slab& slab : acc) clear(slab);
    if (first < steps) run_widening(ceil_div(steps - first, G::kSlices), acc, [](int) {});
    at_ = end;
  }

  // Descriptors in the current stage.
  CB_DEVICE uint64_t a(int slab, int k) const { return a_ + stage() + A::advance(slab * kSlabM, k); }
  CB_DEVICE uint64_t b(int k) const { return b_ + stage() + B::advance(0, k); }
  CB_DEVICE uint32_t stage() const { return at_.stage * (Stage<G>::kBytes / 16); }

  CB_DEVICE const uint32_t* stage_scales() const { return scales_ + at_.stage * Scales::kWords; }

  template <class... Operands>
  CB_DEVICE static void multiply(Slab& acc, bool accumulate, Operands... operands) {
    issue(UpTo<G::kTileN / 2>{}, acc, accumulate, operands...);
  }
  template <int... I, class... Operands>
  CB_DEVICE static void issue(Indices<I...>, Slab& acc, bool accumulate, Operands... operands) {
    using cute::SM90::GMMA::ScaleOut;
    G::Mma::fma(operands..., acc[I]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
  }

  CB_DEVICE static void clear(Slab& slab) {
#pragma unroll
    for (int i = 0; i < G::kTileN / 2; ++i) slab[i] = 0;
  }

  Pipeline<G>& pipeline_;
  char* const stages_;
  const uint32_t* const scales_;
  const int first_row_, lane_;
  const uint64_t a_ = A::descriptor(stages_) + A::advance(first_row_ / kSlabM * kSlabM, 0);
  const uint64_t b_ = B::descriptor(stages_ + Stage<G>::kBAt);
  typename Pipeline<G>::Position at_;
};

}  // namespace cutlass_backend::lean
