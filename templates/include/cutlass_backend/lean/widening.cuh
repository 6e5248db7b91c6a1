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

// int8 and FP8 are widened exactly. A quad of lanes reads a row's 16 terms for one WGMMA, and each keeps four.
template <class G>
struct ByteWidener {
  int first_row, lane;

  CB_DEVICE void widen(const char* stage, const uint32_t*, int half, HalfStep<G>& words) const {
    const int row = first_row + lane / 4;
#pragma unroll
    for (int i = 0; i < 8 * G::kAllSlabs; ++i) {
      const int slab = i / 8, mma = i / 2 % 4, lower = i % 2, piece = (4 * half + mma) ^ row % 8;
      const int below = slab / G::kSlabs * G::kOutputM + slab % G::kSlabs * kSlabM + lower * 8;
      const auto sixteen = reinterpret_cast<const Vector<uint32_t, 4>*>(stage)[8 * (row + below) + piece];
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        words[slab][mma][2 * eight + lower] = widen_pair(sixteen.elements[2 * eight], sixteen.elements[2 * eight + 1]);
      }
    }
  }

 private:
  // Of eight terms, this lane's two. An int8 is its low seven bits less its sign bit, and both fit in the mantissa of
  // a power of two.
  CB_DEVICE uint32_t widen_pair(uint32_t low_four, uint32_t high_four) const {
    using To = typename G::B;
    if constexpr (kSame<typename G::A, i8>) {
      constexpr uint32_t kPower = kSame<To, bf16> ? 0x43004300 : 0x64006400;
      const uint32_t spread = __byte_perm(low_four, high_four, lane % 4 * 0x202 + 0x100);
      const uint32_t sign = and_or(spread, 0x00800080, kPower);
      uint32_t word = and_or(spread, 0x007f007f, kPower);
      if constexpr (kSame<To, bf16>) asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(sign));
      if constexpr (kSame<To, f16>) asm("sub.f16x2 %0, %0, %1;" : "+r"(word) : "r"(sign));
      return word;
    } else {
      const unsigned short both = __byte_perm(low_four, high_four, lane % 4 * 0x22 + 0x10);
      if constexpr (kSame<To, f16>) return as_f16_pair<typename G::A>(both);
      float low, high;
      unpack<typename G::A>(both, low, high);
      return pack<To>(low, high);
    }
  }
};

// A piece of int4 weights is one row's 32 terms, and has one scale. A lane needs four pairs of them, eight terms apart.
template <class G>
struct NibbleWidener {
  using Scales = StageScales<G>;
  using Format = typename G::AScales;
  int first_row, lane;

  CB_DEVICE void widen(const char* stage, const uint32_t* scales, int half, HalfStep<G>& words) const {
#pragma unroll
    for (int i = 0; i < 4 * G::kAllSlabs; ++i) {
      const int slab = i / 4, lower = i / 2 % 2, piece = 2 * half + i % 2, product = slab / G::kSlabs;
      const int first = first_row + slab % G::kSlabs * kSlabM + lower * 8;
      const char* const data = stage + product * Stage<G>::A::kBytes;
      const auto pairs = G::kInt4Tiles ? from_tile(data, first, piece) : from_row(data, first, piece);
      const uint32_t both = scales[Scales::a_at(product) + Scales::A::word(first + lane / 4, 32 * piece)];
      const uint32_t scale = __byte_perm(both, 0, 0x1010), zero = __byte_perm(both, 0, 0x3232);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        words[slab][i % 2 * 2 + pair / 2][pair % 2 * 2 + lower] = weights(pairs.elements[pair], scale, zero);
      }
    }
  }

 private:
  using Pairs = Vector<uint32_t, 4>;  // each has its nibbles in bits 0 to 3 and 16 to 19

  // Of the eight rows from `first` on, each quad of lanes reads one. torch's tiles give a lane just what it needs.
  CB_DEVICE Pairs from_tile(const char* data, int first, int piece) const {
    const auto* tile = reinterpret_cast<const Vector<uint32_t, 2>*>(data + first / 8 * kInt4TileBytes);
    const Vector<uint32_t, 2> two = tile[2 * lane + piece / 2];
    const uint32_t word = two.elements[piece % 2];
    return {{word, word >> 4, word >> 8, word >> 12}};
  }

  // In a row, it needs one byte of each word.
  CB_DEVICE Pairs from_row(const char* data, int first, int piece) const {
    const int row = first + lane / 4, twist = row / 2 % 4;  // the swizzle of 64-byte lines
    const uint32_t picks = lane % 4 * 0x101 + (Format::kHighFirst ? 0x004 : 0x400);
    Pairs pairs = reinterpret_cast<const Pairs*>(data)[4 * row + (piece ^ twist)];
#pragma unroll
    for (uint32_t& word : pairs.elements) word = __byte_perm(word, word >> 4, picks);
    return pairs;
  }

  // In the mantissa of 128, a nibble makes 128 + nibble.
  CB_DEVICE static uint32_t weights(uint32_t nibbles, uint32_t scale, uint32_t zero) {
    constexpr uint32_t k128 = 0x43004300, kOrigin = k128 + Format::kOffset * 0x10001, kMinusZero = 0x80008000;
    uint32_t word = and_or(nibbles, 0x000f000f, k128);
    asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(kOrigin));
    if constexpr (Format::kZeroFirst) asm("sub.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(zero));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(scale), "r"(Format::kZeroFirst ? kMinusZero : zero));
    return word;
  }
};

template <class G>
using Widener = Select<G::kInt4, ByteWidener<G>, NibbleWidener<G>>;

}  // namespace cutlass_backend::lean
