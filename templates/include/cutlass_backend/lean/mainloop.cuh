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

  static_assert(!G::kPingPong || !(kCastsA || G::kPromotes));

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
    const int signal_step = max(steps - kLead, 0);
    const auto signal = [&](int step) {
      if (step == signal_step) near_end();
    };
    if constexpr (kCastsA) {
      run_casting(steps, acc, signal);
    } else if constexpr (G::kPromotes) {
      run_promoting(steps, acc, signal);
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
  // in fp32. Meanwhile the tile's other consumers keep the tensor cores busy.
  template <class Signal>
  CB_DEVICE void run_promoting(int steps, Accumulators& acc, Signal signal) {
#pragma unroll
    for (Slab& slab : acc) clear(slab);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.next()) {
      pipeline_.wait(at_);
#pragma unroll
      for (int slab = 0; slab < G::kSlabs; ++slab) {
        Slab partial;
        cute::warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < G::kTileK; k += kMmaK) multiply(partial, k > 0, a(slab, k), b(k));
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        if (slab + 1 == G::kSlabs) pipeline_.release(at_.stage, lane_);
        fence(partial);
#pragma unroll
        for (int i = 0; i < G::kTileN / 2; ++i) acc[slab][i] += partial[i];
        fence(acc[slab]);
      }
      signal(step);
    }
  }

  // An 8-bit A goes through registers, where it is cast to B's type.
  template <class Signal>
  CB_DEVICE void run_casting(int steps, Accumulators& acc, Signal signal) {
    const int row = first_row_ + lane_ / 4, twist = row / 2 % 4;  // the swizzle of 64-byte lines
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.next()) {
      pipeline_.wait(at_);
      const char* mine = stages_ + at_.stage * Stage<G>::kBytes + row * A::kLineBytes + lane_ % 4 * 2;
      uint32_t words[G::kSlabs][4][4];
#pragma unroll
      for (int i = 0; i < 16 * G::kSlabs; ++i) {
        const int slab = i / 16, mma = i / 4 % 4, word = i % 4;
        const char* pair = mine + (slab * kSlabM + word % 2 * 8) * A::kLineBytes + (mma ^ twist) * 16 + word / 2 * 8;
        words[slab][mma][word] = cast_pair(*reinterpret_cast<const unsigned short*>(pair));
        cute::warpgroup_fence_operand(words[slab][mma][word]);
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4 * G::kSlabs; ++i) {
        const int slab = i % G::kSlabs, mma = i / G::kSlabs;
        const uint32_t* w = words[slab][mma];
        multiply(acc[slab], step > 0 || mma > 0, w[0], w[1], w[2], w[3], b(mma * kMmaK));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pipeline_.release(at_.stage, lane_);
      signal(step);
    }
  }

  // Descriptors in the current stage.
  CB_DEVICE uint64_t a(int slab, int k) const { return a_ + stage() + A::advance(slab * kSlabM, k); }
  CB_DEVICE uint64_t b(int k) const { return b_ + stage() + B::advance(0, k); }
  CB_DEVICE uint32_t stage() const { return at_.stage * (Stage<G>::kBytes / 16); }

  // Exactly. An int8 is its low seven bits less its sign bit, and both fit in the mantissa of a power of two.
  CB_DEVICE static uint32_t cast_pair(unsigned short both) {
    using To = typename G::B;
    if constexpr (kSame<typename G::A, i8>) {
      constexpr uint32_t kPower = kSame<To, bf16> ? 0x43004300 : 0x64006400;
      const uint32_t bytes = __byte_perm(both, 0, 0x4140), sign = and_or(bytes, 0x00800080, kPower);
      uint32_t word = and_or(bytes, 0x007f007f, kPower);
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

  // The compiler would spend two instructions on two constants.
  CB_DEVICE static uint32_t and_or(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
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

  CB_DEVICE static void clear(Slab& slab) {
#pragma unroll
    for (int i = 0; i < G::kTileN / 2; ++i) slab[i] = 0;
  }
  // Keeps the compiler from moving uses of these registers across a wait.
  CB_DEVICE static void fence(Slab& slab) {
#pragma unroll
    for (int i = 0; i < G::kTileN / 2; ++i) cute::warpgroup_fence_operand(slab[i]);
  }

  Pipeline<G>& pipeline_;
  const char* const stages_;
  const int first_row_, lane_;
  const uint64_t a_ = A::descriptor(stages_) + A::advance(first_row_ / kSlabM * kSlabM, 0);
  const uint64_t b_ = B::descriptor(stages_ + A::kBytes);
  typename Pipeline<G>::Position at_;
};

}  // namespace cutlass_backend::lean
