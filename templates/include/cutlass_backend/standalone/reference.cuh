// Naive kernels that compute what the kernel under test should have stored, and count the differences.
#pragma once

#include <cutlass_backend/standalone/tensors.cuh>

namespace cutlass_backend::standalone {

// One application of the epilogue: a whole call, or one of its siblings.
template <class Functor>
struct Application {
  int batch, m, n, parts;
  Bound operands[kMaxParts * kOperands], inputs[Functor::Inputs::kSize + 1], outputs[Functor::Outputs::kSize];
  void* expected[Functor::Outputs::kSize];  // dense, and neither rounded nor reduced
};

template <class Access>
using Expected = Wide<typename Access::Element>;

template <class Product>
CB_DEVICE auto multiply(const Bound* operands, int batch, int row, int column) {
  typename Product::Accumulator sum = 0;
  for (int term = 0; term < operands[kA].view.columns; ++term) {
    sum += Product::A::load(operands[kA], batch, row, term) * Product::B::load(operands[kB], batch, column, term);
  }
  return sum;
}

template <class Product, class Functor, int... P, int... I, int... O>
CB_DEVICE void expect_one(const Application<Functor>& it, i64 index, Indices<P...>, Indices<I...>, Indices<O...>) {
  const int column = index % it.n, row = index / it.n % it.m, batch = index / it.n / it.m;
  typename Product::Accumulator sums[sizeof...(P)] = {};
  for (int part = 0; part < it.parts; ++part) {
    sums[part % sizeof...(P)] += multiply<Product>(it.operands + part * kOperands, batch, row, column);
  }
  Functor::apply(sums[P]..., Functor::Inputs::template At<I>::load(it.inputs[I], batch, row, column)...,
                 static_cast<Expected<typename Functor::Outputs::template At<O>>*>(it.expected[O])[index]...);
}

template <class Product, class Functor>
__global__ void expect(const __grid_constant__ Application<Functor> it) {
  for_each_index(i64(it.batch) * it.m * it.n, [&](i64 index) {
    expect_one<Product>(it, index, UpTo<Product::kAccumulators>{}, typename Functor::Inputs::Positions{},
                        typename Functor::Outputs::Positions{});
  });
}

template <class T>
CB_DEVICE bool differs(T got, Wide<T> expected, float slack) {
  if constexpr (kSame<Wide<T>, float>) {
    const float a = widen(got), b = cast<T>(expected), relative = kFp8<T> ? 0.25f : 0.02f;
    return !(a == b || (isnan(a) && isnan(b)) || fabsf(a - b) <= relative * fabsf(b) + slack);
  } else {
    using Bits = Select<kSame<T, bool>, T, u8>;  // a poisoned bool is neither true nor false
    return reinterpret_cast<const Bits&>(got) != static_cast<Bits>(expected);
  }
}

template <class Access>
__global__ void compare(Bound output, const Expected<Access>* expected, int batches, int m, int n,
                        unsigned long long* wrong) {
  const int rows = output.view.rows, columns = output.view.columns;
  for_each_index(i64(batches) * rows * columns, [&](i64 index) {
    const int column = index % columns, row = index / columns % rows, batch = index / columns / rows;
    const int top = row * kRowsPerElement<Access>, left = column * kColumnsPerElement<Access>;
    const Expected<Access>* first = expected + (i64(batch) * m + top) * n + left;
    Expected<Access> value = *first;
    float slack = 1e-3f;
    if constexpr (kReduces<Access>) {
      const int count = Access::kOverRows ? min(kGroupRows, m - top) : min(kGroupColumns, n - left);
      Moments moments{value};
      for (i64 i = 1; i < count; ++i) {
        const float next = first[Access::kOverRows ? i * n : i];
        value = Access::combine(value, next);
        moments.add(next);
        slack += 1e-5f * fabsf(next);  // a sum in another order rounds differently
      }
      if constexpr (Access::kCombine == Combine::kM2) value = moments.m2(count);
    }
    if (differs(*Access::address(output, batch, row, column), value, slack)) atomicAdd(wrong, 1);
  });
}

// How many elements of the outputs are wrong.
template <class Product, class Functor, int... O>
unsigned long long count_wrong(Application<Functor> it, Indices<O...>) {
  using Outputs = typename Functor::Outputs;
  unsigned long long wrong = 0, *counter = static_cast<unsigned long long*>(poisoned(sizeof(wrong)));
  require(cudaMemset(counter, 0, sizeof(wrong)));
  ((it.expected[O] = poisoned(sizeof(Expected<typename Outputs::template At<O>>) * it.batch * it.m * it.n)), ...);
  expect<Product><<<kBlocks, kThreads>>>(it);
  const auto check = [&](auto access, int index) {
    using Access = decltype(access);
    compare<Access><<<kBlocks, kThreads>>>(it.outputs[index], static_cast<Expected<Access>*>(it.expected[index]),
                                           it.batch, it.m, it.n, counter);
  };
  (check(typename Outputs::template At<O>{}, O), ...);
  require(cudaGetLastError());
  require(cudaMemcpy(&wrong, counter, sizeof(wrong), cudaMemcpyDeviceToHost));
  for (void* memory : it.expected) require(cudaFree(memory));
  return wrong;
}

}  // namespace cutlass_backend::standalone
