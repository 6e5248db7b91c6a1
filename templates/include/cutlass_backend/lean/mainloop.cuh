// Multiplies the ring's stages by WGMMA. One consumer warpgroup runs it.
#pragma once

#include <cutlass_backend/lean/operand.cuh>
#include <cutlass_backend/lean/pipeline.cuh>

namespace cutlass_backend::lean {

template <class G>
class Mainloop {
  using A = typename Stage<G>::A;
  using B = typename Stage<G>::B;
  using Accumulators = typename G::Accumulators;
  using Slab = typename G::Slab;

  static constexpr int kMmaK = G::kTileK / 4;
  static constexpr bool kCastsA = sizeof(typename G::A) < sizeof(typename G::B);

  // Whether one step's WGMMAs stay in flight while the next step's are issued, so that the tensor cores never wait for
  // us. If not, it is the other consumers that keep them busy.
  static constexpr bool kOverlaps = !kCastsA && !G::kPromotes;

  // `near_end` comes a few microseconds early: longer than a read from memory takes, shorter than a line lasts in L2.
  static constexpr int kLead = 12;

 public:
  // The warp's 16 rows of each slab start at `first_row` of the tile.
  CB_DEVICE Mainloop(Pipeline<G>& pipeline, const char* stages, int first_row, int lane)
      : pipeline_(pipeline), stages_(stages), first_row_(first_row), lane_(lane) {}

  // Passes over the other consumer's job.
  CB_DEVICE void skip(int steps) { at_.skip(steps); }

  // `all_issued` is called as soon as the tensor cores may be given other work.
  template <class NearEnd, class AllIssued>
  CB_DEVICE void run(int steps, Accumulators& acc, NearEnd near_end, AllIssued all_issued) {
    const uint64_t a0 = A::descriptor(stages_) + A::advance(first_row_ / kSlabM * kSlabM, 0);
    const uint64_t b0 = B::descriptor(stages_ + A::kBytes);
    const int signal_step = max(steps - kLead, 0);
    if constexpr (G::kPromotes) for_each(acc, [](float& value) { value = 0.f; });
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.next()) {
      const uint32_t stage = at_.stage * (Stage<G>::kBytes / 16);
      pipeline_.wait(at_);
      if constexpr (kCastsA) {
        step_casting(acc, stages_ + at_.stage * Stage<G>::kBytes, b0 + stage, step > 0);
      } else if constexpr (G::kPromotes) {
        step_promoting(acc, a0 + stage, b0 + stage);
      } else {
        step_plain(acc, a0 + stage, b0 + stage, step > 0);
        pipeline_.release(previous, lane_, step > 0);
        previous = at_.stage;
      }
      if (step == signal_step) near_end();
    }
    all_issued();
    if constexpr (kOverlaps) {
      cute::warpgroup_wait<0>();
      pipeline_.release(previous, lane_);
    }
    for_each(acc, [](auto& value) { cute::warpgroup_fence_operand(value); });
  }

 private:
  // Returns once the step before has finished.
  CB_DEVICE static void step_plain(Accumulators& acc, uint64_t a, uint64_t b, bool accumulate) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < G::kTileK; k += kMmaK) {
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        multiply(acc[slab], accumulate || k > 0, a + A::advance(slab * kSlabM, k), b + B::advance(0, k));
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }

  // FP8 tensor cores keep 22 bits of a sum. So each step starts from zero, and is added to the total in fp32.
  CB_DEVICE void step_promoting(Accumulators& acc, uint64_t a, uint64_t b) {
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) {
      Slab partial;
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < G::kTileK; k += kMmaK) {
        multiply(partial, k > 0, a + A::advance(slab * kSlabM, k), b + B::advance(0, k));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      if (slab + 1 == G::kSlabs) pipeline_.release(at_.stage, lane_);
#pragma unroll
      for (int i = 0; i < G::kTileN / 2; ++i) {
        cute::warpgroup_fence_operand(partial[i]);
        acc[slab][i] += partial[i];
      }
    }
  }

  // An 8-bit A goes through registers, where it is cast to B's type.
  CB_DEVICE void step_casting(Accumulators& acc, const char* a, uint64_t b, bool accumulate) {
    uint32_t words[G::kSlabs][4][4];
    const int row = first_row_ + lane_ / 4, twist = row / 2 % 4;  // the swizzle of 64-byte lines
    const char* mine = a + row * A::kLineBytes + lane_ % 4 * 2;
#pragma unroll
    for (int i = 0; i < G::kSlabs * 16; ++i) {
      const int slab = i / 16, mma = i / 4 % 4, word = i % 4;
      const char* pair = mine + (slab * kSlabM + word % 2 * 8) * A::kLineBytes + (mma ^ twist) * 16 + word / 2 * 8;
      words[slab][mma][word] = cast_pair(*reinterpret_cast<const unsigned short*>(pair));
      cute::warpgroup_fence_operand(words[slab][mma][word]);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < G::kSlabs * 4; ++i) {
      const int slab = i % G::kSlabs, mma = i / G::kSlabs;
      const uint32_t* w = words[slab][mma];
      multiply(acc[slab], accumulate || mma > 0, w[0], w[1], w[2], w[3], b + B::advance(0, mma * kMmaK));
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pipeline_.release(at_.stage, lane_);
  }

  // Exactly. An int8 is its low seven bits less its sign bit, and both fit in the mantissa of a power of two.
  CB_DEVICE static uint32_t cast_pair(unsigned short both) {
    using To = typename G::B;
    if constexpr (kSame<typename G::A, i8>) {
      constexpr uint32_t kPower = kSame<To, bf16> ? 0x43004300 : 0x64006400;
      const uint32_t bytes = __byte_perm(both, 0, 0x4140), sign = bytes & 0x00800080 | kPower;
      uint32_t word = bytes & 0x007f007f | kPower;
      if constexpr (kSame<To, bf16>) asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(sign));
      if constexpr (kSame<To, f16>) asm("sub.f16x2 %0, %0, %1;" : "+r"(word) : "r"(sign));
      return word;
    } else if constexpr (kSame<To, f16>) {
      return as_f16_pair<typename G::A>(both);
    } else {
      float low, high;
      unpack<typename G::A>(both, low, high);
      return pack<To>(low, high);
    }
  }

  template <class... Operands>
  CB_DEVICE static void multiply(Slab& acc, bool accumulate, Operands... operands) {
    issue(UpTo<G::kTileN / 2>{}, acc, accumulate, operands...);
  }
  template <int... I, class... Operands>
  CB_DEVICE static void issue(Indices<I...>, Slab& acc, bool accumulate, Operands... operands) {
    using cute::SM90::GMMA::ScaleOut;
    G::Mma::fma(operands..., acc[I]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
  }

  template <class Visit>
  CB_DEVICE static void for_each(Accumulators& acc, Visit visit) {
#pragma unroll
    for (int i = 0; i < G::kSlabs * G::kTileN / 2; ++i) visit(acc[i / (G::kTileN / 2)][i % (G::kTileN / 2)]);
  }

  Pipeline<G>& pipeline_;
  const char* const stages_;
  const int first_row_, lane_;
  typename Pipeline<G>::Position at_;
};

}  // namespace cutlass_backend::lean
