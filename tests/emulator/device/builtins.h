// The keywords, types and functions that CUDA gives to every kernel.
#pragma once

#include <math.h>

#include "calls.h"

#define __CUDACC__
#define __CUDA_ARCH__ 900
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (emulator::place().thread)
#define blockIdx (emulator::place().block)
#define blockDim (emulator::place().threads)
#define gridDim (emulator::place().blocks)

#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define rsqrtf(x) (1.f / sqrtf(x))

namespace emulator {

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};

template <class T>
T shuffle_from(T value, int lane) {
  static_assert(sizeof(T) <= 8);
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = shuffle(bits, lane);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

inline int lane() { return threadIdx.x % 32; }

// Only whole warps are modelled, so any other mask fails to compile.
struct WholeWarp {
  consteval WholeWarp(unsigned mask) {
    if (mask != ~0u) __builtin_abort();
  }
};

}  // namespace emulator

using float2 = emulator::Two<float>;
using int2 = emulator::Two<int>;
using float4 = emulator::Four<float>;
using int4 = emulator::Four<int>;
using uint4 = emulator::Four<unsigned>;

// As in CUDA, both integers take their common type before they are compared.
constexpr auto min(auto a, auto b) -> decltype(a % b) { return a < b ? a : b; }
constexpr auto max(auto a, auto b) -> decltype(a % b) { return a > b ? a : b; }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

auto __ldg(const auto* from) { return *from; }
auto __ldcg(const auto* from) { return *from; }
void __stcg(auto* to, auto value) { *to = value; }

// Threads change over only where one of them waits, so plain code is atomic.
template <class T>
T atomicCAS(T* address, T expected, T value) {
  const T before = *address;
  if (before == expected) *address = value;
  return before;
}

inline void __trap() { emulator::trap(); }
inline void __nanosleep(unsigned) { emulator::sleep_until_a_store(); }
inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(emulator::WholeWarp = ~0u) { emulator::sync_warp("__syncwarp"); }
inline unsigned __ballot_sync(emulator::WholeWarp, bool vote) { return emulator::ballot(vote); }
inline bool __any_sync(emulator::WholeWarp, bool vote) { return emulator::ballot(vote); }

auto __shfl_sync(emulator::WholeWarp, auto value, int from, int width = 32) {
  return emulator::shuffle_from(value, (emulator::lane() & -width) | (from & (width - 1)));
}
auto __shfl_xor_sync(emulator::WholeWarp, auto value, int distance) {
  return emulator::shuffle_from(value, (emulator::lane() ^ distance) & 31);
}
auto __shfl_up_sync(emulator::WholeWarp, auto value, unsigned distance, int width = 32) {
  const unsigned lane = emulator::lane();
  return emulator::shuffle_from(value, lane % width < distance ? lane : lane - distance);
}
