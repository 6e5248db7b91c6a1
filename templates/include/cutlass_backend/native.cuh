// CUTLASS's names for our element types.
#pragma once

#include <cutlass/bfloat16.h>
#include <cutlass/half.h>

#include <cutlass_backend/element.cuh>

namespace cutlass_backend {

template <class T>
using Native = Select<kSame<T, bf16>  ? 0
                      : kSame<T, f16> ? 1
                                      : 2,
                      cutlass::bfloat16_t, cutlass::half_t, T>;

}  // namespace cutlass_backend
