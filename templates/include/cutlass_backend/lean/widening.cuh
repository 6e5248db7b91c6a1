// An A that is narrower than B goes through registers, where it is widened to B's type.
//
// A widener makes the four words that a thread gives to each WGMMA: rows r and r + 8 at two terms, and then the same
// rows at two terms eight further on. It works on half a step at a time.
#pragma once

#include <cutlass_backend/lean/operand.cuh>
#include <cutlass_backend/lean/scales.cuh>

namespace cutlass_backend::lean {

template <class G>
using HalfStep = uint32_t[G::kAllSlabs][G::kTileK / 32][4];

// The compiler would spend two instructions on two constants.
CB_DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// int8 and FP8 are widened exactly.
template <class G>
struct ByteWidener {
  int first_row, lane;

  CB_DEVICE void widen(const char* stage, const uint32_t*, int half, HalfStep<G>& words) const {
    constexpr int kLineBytes = Stage<G>::A::kLineBytes;
    const int row = first_row + lane / 4, twist = row / 2 % 4;  // the swizzle of 64-byte lines
    const char* mine = stage + row * kLineBytes + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8 * G::kAllSlabs; ++i) {
      const int slab = i / 8, mma = i / 4 % 2, word = i % 4, piece = (2 * half + mma) ^ twist;
      const int below = slab / G::kSlabs * G::kOutputM + slab % G::kSlabs * kSlabM + word % 2 * 8;
      const char* pair = mine + below * kLineBytes + piece * 16 + word / 2 * 8;
      words[slab][mma][word] = widen_pair(*reinterpret_cast<const unsigned short*>(pair));
    }
  }

 private:
  // An int8 is its low seven bits less its sign bit, and both fit in the mantissa of a power of two.
  CB_DEVICE static uint32_t widen_pair(unsigned short both) {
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
};

// torch's int4 tiles already give each lane the terms that it needs: see cutlass_backend/ir/int4.py.
template <class G>
struct NibbleWidener {
  using Scales = StageScales<G>;
  int first_row, lane;

  CB_DEVICE void widen(const char* stage, const uint32_t* scales, int half, HalfStep<G>& words) const {
#pragma unroll
    for (int i = 0; i < 2 * G::kAllSlabs; ++i) {
      const int slab = i / 2, lower = i % 2, product = slab / G::kSlabs;
      const int row = first_row + slab % G::kSlabs * kSlabM + lower * 8;
      const char* tile = stage + product * Stage<G>::A::kBytes + row / 8 * kInt4TileBytes;
      const auto packed = reinterpret_cast<const Vector<uint32_t, 2>*>(tile)[2 * lane + half];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint32_t both = scales[Scales::a_at(product) + Scales::A::word(row + lane / 4, 64 * half + 32 * j)];
        const uint32_t scale = __byte_perm(both, 0, 0x1010), zero = __byte_perm(both, 0, 0x3232);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          words[slab][2 * j + pair / 2][pair % 2 * 2 + lower] = weights(packed.elements[j] >> 4 * pair, scale, zero);
        }
      }
    }
  }

 private:
  // In the mantissa of 128, a nibble makes 128 + nibble.
  CB_DEVICE static uint32_t weights(uint32_t nibbles, uint32_t scale, uint32_t zero) {
    constexpr uint32_t k128 = 0x43004300, k136 = 0x43084308;
    uint32_t word = and_or(nibbles, 0x000f000f, k128);
    asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(k136));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(scale), "r"(zero));
    return word;
  }
};

template <class G>
using Widener = Select<G::kInt4, ByteWidener<G>, NibbleWidener<G>>;

}  // namespace cutlass_backend::lean
