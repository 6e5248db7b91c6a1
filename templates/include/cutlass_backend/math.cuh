// Functions of the op table (cutlass_backend/ir/ops.py) that are more than one expression.
#pragma once

#include <cutlass_backend/element.cuh>
#include <cutlass_backend/philox.cuh>

namespace cutlass_backend::math {

// Unlike fmaxf and fminf, these keep NaN.
#if __CUDA_ARCH__ >= 800
CB_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
CB_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
CB_DEVICE float maximum(float a, float b) { return isnan(a) || isnan(b) ? a + b : fmaxf(a, b); }
CB_DEVICE float minimum(float a, float b) { return isnan(a) || isnan(b) ? a + b : fminf(a, b); }
#endif

// Takes the sign of the divisor, as in Python. Integer division by zero gives zero.
CB_DEVICE float remainder(float a, float b) {
  const float r = fmodf(a, b);
  return r != 0.f && (r < 0.f) != (b < 0.f) ? r + b : r;
}
template <class T>
CB_DEVICE T remainder(T a, T b) {
  const T r = b ? a % b : 0;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

// Rounds the exact quotient down; floorf(a / b) would round twice.
CB_DEVICE float floor_divide(float a, float b) {
  if (b == 0.f) return a / b;
  const float r = fmodf(a, b);
  const float quotient = (a - r) / b - (r != 0.f && (r < 0.f) != (b < 0.f));
  if (quotient == 0.f) return copysignf(0.f, a / b);
  const float whole = floorf(quotient);
  return quotient - whole > 0.5f ? whole + 1.f : whole;
}
template <class T>
CB_DEVICE T floor_divide(T a, T b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

template <class T>
CB_DEVICE T power(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == T(-1) ? (exponent % 2 ? -1 : 1) : 0;
  unsigned long long result = 1, square = base;
  for (; exponent; exponent /= 2, square *= square) {
    if (exponent % 2) result *= square;
  }
  return static_cast<T>(result);
}

template <class T>
CB_DEVICE T gcd(T a, T b) {
  for (a = a < 0 ? -a : a, b = b < 0 ? -b : b; a;) {
    const T rest = b % a;
    b = a;
    a = rest;
  }
  return b;
}

template <class T>
CB_DEVICE T shift_left(T a, T b) {
  return b < 0 || b >= T(8 * sizeof(T)) ? 0 : static_cast<T>(static_cast<unsigned long long>(a) << b);
}
template <class T>
CB_DEVICE T shift_right(T a, T b) {
  return b < 0 || b >= T(8 * sizeof(T)) ? -(a < 0) : a >> b;
}

// The next value of type T after `from`, in the direction of `to`.
template <class T>
CB_DEVICE float next_after(float from, float to) {
  if (isnan(from) || isnan(to)) return from + to;
  if (from == to) return to;
  if (from == 0.f) return copysignf(widen(T{1}), to);
  const int step = (from < to) == (from > 0.f) ? 1 : -1;
  return widen(T{static_cast<unsigned short>(narrow<T>(from).bits + step)});
}
template <>
CB_DEVICE float next_after<float>(float from, float to) {
  return nextafterf(from, to);
}

CB_DEVICE float lerp(float from, float to, float weight) {
  return fabsf(weight) < 0.5f ? from + weight * (to - from) : to - (to - from) * (1.f - weight);
}

}  // namespace cutlass_backend::math

// Forms that cost one or two special-function instructions. Their error is below the rounding of a 16-bit result.
namespace cutlass_backend::fast {

CB_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CB_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
CB_DEVICE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
CB_DEVICE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
CB_DEVICE float exp(float x) { return exp2(x * 1.44269504f); }

// Not written with tanh, which would save an instruction but lose the relative accuracy of the left tail.
CB_DEVICE float sigmoid(float x) {
  float y = 1.f + exp2(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

// (1 + erf(x / sqrt 2)) / 2 within 4e-7, from a polynomial fit to the logarithm of the tail. The polynomial falls
// for ever, so large arguments need no clamp, and NaN survives.
CB_DEVICE float normal_cdf(float x) {
  const float t = fabsf(x);
  float p = -0.00052046144f;
  p = p * t + 0.0073975248f;
  p = p * t - 0.052561259f;
  p = p * t - 0.45925467f;
  p = p * t - 1.1510914f;
  const float tail = exp2(p * t - 1.f);
  return x > 0.f ? 1.f - tail : tail;
}

CB_DEVICE float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return half * tanh(x * (0.79788456f + 0.035677408f * (x * x))) + half;
}

}  // namespace cutlass_backend::fast
