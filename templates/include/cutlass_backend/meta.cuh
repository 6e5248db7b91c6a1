// The few compile-time tools that the kernels need. The standard ones are slow to parse, or absent, under NVRTC.
#pragma once

#define CB_DEVICE __device__ __forceinline__
#define CB_ANYWHERE __host__ __device__ __forceinline__

namespace cutlass_backend {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <int... I>
struct Indices {};

namespace detail {

template <int N, int... I>
struct Count : Count<N - 1, N - 1, I...> {};
template <int... I>
struct Count<0, I...> {
  using Type = Indices<I...>;
};

template <int I, class T, class... Rest>
struct Select : Select<I - 1, Rest...> {};
template <class T, class... Rest>
struct Select<0, T, Rest...> {
  using Type = T;
};

template <int I, class T>
struct Member {
  T value;
};

template <class Positions, class... T>
struct Members;
template <int... I, class... T>
struct Members<Indices<I...>, T...> : Member<I, T>... {};

}  // namespace detail

template <int N>
using UpTo = typename detail::Count<N>::Type;

// The I-th of the given types.
template <int I, class... T>
using Select = typename detail::Select<I, T...>::Type;

template <class... T>
struct List {
  static constexpr int kSize = sizeof...(T);
  using Positions = UpTo<sizeof...(T)>;
  template <int I>
  using At = Select<I, T..., void>;
};

template <class... T>
using Tuple = detail::Members<UpTo<sizeof...(T)>, T...>;

template <int I, class T>
CB_DEVICE T& at(detail::Member<I, T>& member) {
  return member.value;
}
template <int I, class T>
CB_DEVICE const T& at(const detail::Member<I, T>& member) {
  return member.value;
}

// An array that can be returned. Indexed by constants, it lives in registers.
template <class T, int N>
struct Values {
  T values[N];
  CB_DEVICE T& operator[](int i) { return values[i]; }
  CB_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <class... Integers>
CB_ANYWHERE constexpr int largest(int first, Integers... others) {
  return ((first = others > first ? others : first), ..., first);
}

CB_ANYWHERE constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }

}  // namespace cutlass_backend
