// Naive kernels that compute what the kernel under test should have stored, and count the differences.
#pragma once

#include <cutlass_backend/standalone/tensors.cuh>

namespace cutlass_backend::standalone {

// One application of the epilogue: a whole call, or one of its siblings.
template <class Functor>
struct Application {
  int batch, m, n, parts;
  Bound operands[kMaxPartTensors], inputs[Functor::Inputs::kSize + 1], outputs[Functor::Outputs::kSize];
  void* expected[Functor::Outputs::kSize];  // dense, and neither rounded nor reduced
};

template <class Access>
using Expected = Wide<typename Access::Element>;

// Whether the gathered operand's index selects rows, or terms.
template <class Product>
constexpr bool kGathersRows = (Product::kGathered == kB ? Product::B::kColumn : Product::A::kColumn) == Step::kUnit;

template <class Product, int Side>
CB_DEVICE auto element(const Bound* part, int batch, int row, int term) {
  if constexpr (Product::kGathered == Side) {
    int& selected = kGathersRows<Product> ? row : term;
    selected = element_of<typename Product::Index>(part[Product::kIndexSlot], selected);
  }
  return Select<Side, typename Product::A, typename Product::B>::load(part[Side], batch, row, term);
}

// The row of a tensor that goes with a row of the product.
template <class Access>
CB_DEVICE int row_of(const Bound* inputs, int row) {
  if constexpr (kIndexed<Access>) row = element_of<typename Access::Index>(inputs[Access::kIndexInput], row);
  return row;
}

template <class Product, class Functor, int... P, int... I, int... O>
CB_DEVICE void expect_one(const Application<Functor>& it, i64 index, Indices<P...>, Indices<I...>, Indices<O...>) {
  using Inputs = typename Functor::Inputs;
  const auto end_of = [&](int group) { return element_of<int>(it.operands[Product::kOffsetsSlot], group); };
  const int column = index % it.n, row = index / it.n % it.m;
  int batch = index / it.n / it.m;
  while (Product::kRaggedRows && batch + 1 < Product::kGroups && end_of(batch) <= row) ++batch;
  const bool is_routed = !Product::kRaggedRows || row < end_of(batch);

  typename Product::Accumulator sums[sizeof...(P)] = {};
  for (int part = 0; is_routed && part < it.parts; ++part) {
    const Bound* slots = it.operands + part * Product::kSlots;
    const Span terms =
        Product::kRaggedK ? Span{batch ? end_of(batch - 1) : 0, end_of(batch)} : Span{0, slots[kA].view.columns};
    for (int term = terms.start; term < terms.end; ++term) {
      sums[part % sizeof...(P)] +=
          element<Product, kA>(slots, batch, row, term) * element<Product, kB>(slots, batch, column, term);
    }
  }
  Functor::apply(sums[P]...,
                 Inputs::template At<I>::load(it.inputs[I], batch,
                                              row_of<typename Inputs::template At<I>>(it.inputs, row), column)...,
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

template <class Access, class Functor>
__global__ void compare(const __grid_constant__ Application<Functor> it, int which, unsigned long long* wrong) {
  const Bound& output = it.outputs[which];
  const auto* expected = static_cast<const Expected<Access>*>(it.expected[which]);
  const int m = it.m, n = it.n, rows = output.view.rows, columns = output.view.columns;
  for_each_index(i64(it.batch) * rows * columns, [&](i64 index) {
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
    const auto got = *Access::address(output, batch, row_of<Access>(it.inputs, row), column);
    if (differs(got, value, slack)) atomicAdd(wrong, 1);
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
  ((compare<typename Outputs::template At<O>><<<kBlocks, kThreads>>>(it, O, counter)), ...);
  require(cudaGetLastError());
  require(cudaMemcpy(&wrong, counter, sizeof(wrong), cudaMemcpyDeviceToHost));
  for (void* memory : it.expected) require(cudaFree(memory));
  return wrong;
}

}  // namespace cutlass_backend::standalone
