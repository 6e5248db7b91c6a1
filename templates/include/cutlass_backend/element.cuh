// Element types in memory, and conversion to and from the types that epilogues compute in.
#pragma once

#include <cutlass_backend/meta.cuh>

namespace cutlass_backend {

struct bf16 {
  unsigned short bits;
};
struct f16 {
  unsigned short bits;
};
struct e4m3 {
  unsigned char bits;
};
struct e5m2 {
  unsigned char bits;
};
// Only an operand can have these types: a word of eight int4 weights in a tile, and a byte of two in a row.
struct i4 {
  unsigned bits;
};
struct u4 {
  unsigned char bits;
};
using f32 = float;
using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

template <class T>
constexpr bool kHalf = kSame<T, bf16> || kSame<T, f16>;
template <class T>
constexpr bool kFp8 = kSame<T, e4m3> || kSame<T, e5m2>;
template <class T>
constexpr bool kNarrow = kHalf<T> || kFp8<T>;

// Narrow floats are computed in fp32, and everything else as it is stored.
template <class T>
using Wide = Select<kNarrow<T>, T, float>;

// Rounds to the nearest even, for cards that have no instruction for it.
CB_DEVICE unsigned bf16_bits(float x) {
  const unsigned bits = __float_as_uint(x);
  return isnan(x) ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// Rounds two floats into the low bits of one word: from sm_80 on, with one instruction. FP8 saturates, and needs sm_89.
template <class T>
CB_DEVICE unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (kSame<T, bf16>) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
    word = bf16_bits(low) | bf16_bits(high) << 16;
#endif
  } else if constexpr (kSame<T, f16>) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}"
        : "=r"(word)
        : "f"(high), "f"(low));
#endif
  } else {
    unsigned short both;
    if constexpr (kSame<T, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    }
    word = both;
  }
  return word;
}

// Two FP8 values as two f16, exactly.
template <class T>
CB_DEVICE unsigned as_f16_pair(unsigned short both) {
  unsigned word;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(both));
  } else {
    word = __byte_perm(both, 0, 0x1404);
  }
  return word;
}

template <class T>
CB_DEVICE void unpack(unsigned word, float& low, float& high) {
  if constexpr (kSame<T, bf16>) {
    low = __uint_as_float(word << 16);
    high = __uint_as_float(word & 0xffff0000u);
  } else if constexpr (kFp8<T>) {
    unpack<f16>(as_f16_pair<T>(word), low, high);
  } else {
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(low), "=f"(high)
        : "r"(word));
  }
}

template <class T>
CB_DEVICE Wide<T> widen(T stored) {
  if constexpr (kNarrow<T>) {
    float low, high;
    unpack<T>(stored.bits, low, high);
    return low;
  } else {
    return stored;
  }
}

template <class T>
CB_DEVICE T narrow(Wide<T> value) {
  if constexpr (kNarrow<T>) {
    return {static_cast<decltype(T::bits)>(pack<T>(value, 0.f))};
  } else {
    return value;
  }
}

// The value that would be read back after storing `x` as a T.
template <class T, class From>
CB_DEVICE Wide<T> cast(From x) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(pack<T>(0.f, static_cast<float>(x)));  // the low half is zero: already an fp32
  } else if constexpr (kSame<T, u8> && kSame<From, float>) {
    return static_cast<u8>(static_cast<i64>(x));  // wraps, as torch does
  } else {
    return widen(narrow<T>(static_cast<Wide<T>>(x)));
  }
}

// Neighbours in a row, moved by one instruction.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T elements[N];
};

}  // namespace cutlass_backend
