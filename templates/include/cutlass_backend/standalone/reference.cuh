// Naive kernels that compute what the kernel under test should have stored, and count the differences.
#pragma once

#include <cutlass_backend/heads.cuh>
#include <cutlass_backend/standalone/tensors.cuh>

namespace cutlass_backend::standalone {

// One application of the epilogue: a whole call, or one of its siblings.
template <class Functor>
struct Application {
  int batch, m, n, parts;
  Bound operands[kMaxPartTensors], inputs[Functor::Inputs::kSize + 1], outputs[Functor::Outputs::kSize];
  void* products[2];                        // dense; only a gate has a second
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
  using Scales = Select<Side, typename Product::AScales, typename Product::BScales>;
  const auto value =
      Select<Side, typename Product::A, typename Product::B>::load(part[Side], batch, row, term ^ Scales::kHighFirst);
  if constexpr (Scales::kScaled) {
    const float word = ScaleWords::load(part[Scales::kSlot], batch, row / Scales::kBlockRows, term / Scales::kBlockK);
    float scale, zero;
    unpack<bf16>(__float_as_uint(word), scale, zero);
    if (kFp8<typename Product::A::Element>) return value * word;
    const float level = value - Scales::kOffset;
    return cast<bf16>(Scales::kZeroFirst ? cast<bf16>(level - zero) * scale : level * scale + zero);
  } else {
    return value;
  }
}

// What a norm multiplies a row by, before its weights.
template <class Product, int Side>
CB_DEVICE float norm_factor(const Bound* part, int row) {
  const int k = part[Product::kNormSlot].view.rows;
  float sum = 0;
  for (int term = 0; Product::kNormalised == Side && term < k; ++term) {
    const float value = element<Product, Side>(part, 0, row, term);
    sum += value * value;
  }
  return rsqrtf(sum / k + __uint_as_float(Product::kEpsilonBits));
}

// What a deferred norm multiplies the product of two rows by.
template <class Product>
CB_DEVICE float deferred_factor(const Bound* part, int a_row, int b_row, int k) {
  const Bound& squares = part[Product::kNormSlot];
  float sum = 0;
  for (int group = 0; group < squares.view.columns; ++group) {
    sum += Squares::load(squares, 0, Product::kDeferred == kA ? a_row : b_row, group);
  }
  return rsqrtf(sum / k + __uint_as_float(Product::kEpsilonBits));
}

template <class Product, int Side>
CB_DEVICE auto normalised(const Bound* part, int batch, int row, int term, float factor) {
  const auto value = element<Product, Side>(part, batch, row, term);
  if constexpr (Product::kNormalised == Side) {
    using T = typename Product::B::Element;
    return cast<T>(value * factor * (widen(element_of<T>(part[Product::kNormSlot], term)) + Product::kAddsOne));
  } else {
    return value;
  }
}

// The row of a tensor that goes with a row of the product.
template <class Access>
CB_DEVICE int row_of(const Bound* inputs, const Bound& tensor, int row) {
  if constexpr (kIndexed<Access>) row = Access::row_for(inputs[Access::kIndexInput], tensor, row);
  return row;
}

template <class Product, class Functor>
CB_DEVICE int end_of(const Application<Functor>& it, int group) {
  return group < 0 ? 0 : element_of<int>(it.operands[Product::kOffsetsSlot], group);
}

// With ragged rows, the batch is the row's group.
template <class Product, class Functor>
CB_DEVICE int batch_of(const Application<Functor>& it, i64 index) {
  int batch = index / it.n / it.m;
  const int row = index / it.n % it.m;
  while (Product::kRaggedRows && batch + 1 < Product::kGroups && end_of<Product>(it, batch) <= row) ++batch;
  return batch;
}

template <class Product, class Functor>
__global__ void multiply(const __grid_constant__ Application<Functor> it) {
  using Sum = typename Product::Accumulator;
  for_each_index(i64(it.batch) * it.m * it.n, [&](i64 index) {
    const int column = index % it.n, row = index / it.n % it.m, batch = batch_of<Product>(it, index);
    const bool is_routed = !Product::kRaggedRows || row < end_of<Product>(it, batch);
    const int a_row = Product::kTransposesBack ? column : row, b_row = Product::kTransposesBack ? row : column;
    Sum sums[Product::kAccumulators] = {};
    for (int part = 0; is_routed && part < it.parts; ++part) {
      const Bound* slots = it.operands + part * Product::kSlots;
      const Span terms = Product::kRaggedK ? Span{end_of<Product>(it, batch - 1), end_of<Product>(it, batch)}
                                           : Span{0, slots[kA].view.columns};
      const float of_a = norm_factor<Product, kA>(slots, a_row), of_b = norm_factor<Product, kB>(slots, b_row);
      Sum& sum = sums[part % Product::kAccumulators];
      for (int term = terms.start; term < terms.end; ++term) {
        sum += normalised<Product, kA>(slots, batch, a_row, term, of_a) *
               normalised<Product, kB>(slots, batch, b_row, term, of_b);
      }
      for (int term = 0; term < Product::kRank; ++term) {
        const Bound* adapter = slots + Product::kAdapterSlot;
        sum += element<Product, kA>(adapter, batch, a_row, term) * element<Product, kB>(adapter, batch, b_row, term);
      }
      if constexpr (Product::kDefers) sum *= deferred_factor<Product>(slots, a_row, b_row, terms.end);
    }
    for (int i = 0; i < Product::kAccumulators; ++i) static_cast<Sum*>(it.products[i])[index] = sums[i];
  });
}

// Applies the functor to one element of the products at a time.
template <class Product, class Functor, class = UpTo<Product::kAccumulators>,
          class = typename Functor::Inputs::Positions, class = typename Functor::Outputs::Positions,
          class = typename Functor::Across::Positions>
struct Evaluator;

template <class Product, class Functor, int... P, int... I, int... O, int... X>
struct Evaluator<Product, Functor, Indices<P...>, Indices<I...>, Indices<O...>, Indices<X...>> {
  using Inputs = typename Functor::Inputs;
  using Outputs = typename Functor::Outputs;
  using Results = Tuple<Expected<typename Outputs::template At<O>>...>;
  using Terms = Values<float, sizeof...(X) + 1>;
  const Application<Functor>& it;

  Terms of_row = {};

  // Elements that are evaluated together: a whole row, if that is reduced.
  static constexpr int kRun = largest(1, Functor::Across::template At<X>::kRowWidth...);

  __device__ void expect(i64 first) {
    ((of_row[X] = reduce<X, Functor::Across::template At<X>::kRowWidth>(first)), ...);
    for (i64 index = first; index < first + kRun; ++index) {
      Results results;
      apply<Needs::kAll>(index, results);
      ((static_cast<Expected<typename Outputs::template At<O>>*>(it.expected[O])[index] = at<O>(results)), ...);
    }
  }

 private:
  template <int Index, int Width, class Node = typename Functor::Across::template At<Index>>
  __device__ float reduce(i64 first) const {
    if constexpr (Width > 0) {
      float total = Node::identity();
#pragma unroll 1
      for (int place = 0; place < Width; ++place) total = Node::combine(total, term<Index>(first + place));
      return total;
    }
    return 0;
  }

  template <unsigned Needed>
  __device__ Terms apply(i64 index, Results& results) const {
    const int column = index % it.n, row = index / it.n % it.m, batch = batch_of<Product>(it, index);
    Terms terms;
    Functor::apply(
        static_cast<const typename Product::Accumulator*>(it.products[P])[index]...,
        Inputs::template At<I>::load(it.inputs[I], batch,
                                     row_of<typename Inputs::template At<I>>(it.inputs, it.inputs[I], row), column)...,
        across_if_needed<X, Needed>(index)..., at<O>(results)..., terms[X]...);
    return terms;
  }

  template <int Index>
  __device__ float term(i64 index) const {
    Results unused;
    return apply<Functor::Across::template At<Index>::kNeeds>(index, unused)[Index];
  }

  template <int Index, unsigned Needed, class Node = typename Functor::Across::template At<Index>>
  __device__ typename Node::Value across_if_needed(i64 index) const {
    if constexpr (Needs::across(Needed, Index)) {
      const int place = index % Node::kWidth;
      return across<Index>(Node{}, index - place, place);
    } else {
      return {};
    }
  }

  // `head` is the index of the head's first element, and `place` the column within the head.
  template <int Index, int Width, int Shift, unsigned Needed>
  __device__ float across(Roll<Width, Shift, Needed> roll, i64 head, int place) const {
    return term<Index>(head + roll.source(place));
  }
  template <int Index, int Width, int Start, int Stop>
  __device__ bool across(Within<Width, Start, Stop> within, i64, int place) const {
    return within.holds(place);
  }
  template <int Index, int Width, Combine How, unsigned Needed>
  __device__ float across(HeadReduction<Width, How, Needed>, i64 head, int) const {
    return reduce<Index, Width>(head);
  }
  template <int Index, int Width, Combine How, unsigned Needed, int Pass>
  __device__ float across(RowReduction<Width, How, Needed, Pass>, i64, int) const {
    return of_row[Index];
  }
  template <int Index, unsigned Needed>
  __device__ float across(Kept<Needed>, i64 index, int) const {
    return term<Index>(index);
  }
};

template <class Product, class Functor>
__global__ void expect(const __grid_constant__ Application<Functor> it) {
  using Each = Evaluator<Product, Functor>;
  for_each_index(i64(it.batch) * it.m * it.n / Each::kRun, [&](i64 run) { Each{it}.expect(run * Each::kRun); });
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
  const int m = it.m, n = it.n, rows = ceil_div(m, kRowsPerElement<Access>);
  const int columns = ceil_div(n, kColumnsPerElement<Access>);
  for_each_index(i64(it.batch) * rows * columns, [&](i64 index) {
    const int column = index % columns, row = index / columns % rows, batch = index / columns / rows;
    const int top = row * kRowsPerElement<Access>, left = column * kColumnsPerElement<Access>;
    const Expected<Access>* first = expected + (i64(batch) * m + top) * n + left;
    Expected<Access> value = *first;
    float slack = 1e-3f;
    if constexpr (kReduces<Access>) {
      const int count = Access::kOverRows ? min(kGroupRows, m - top) : min(kGroupColumns, n - left);
      Moments moments{value};
      Exponentials exponentials;
      exponentials.raise_to(value), exponentials.add(value);
      for (i64 i = 1; i < count; ++i) {
        const float next = first[Access::kOverRows ? i * n : i];
        value = Access::combine(value, next);
        moments.add(next);
        exponentials.raise_to(next), exponentials.add(next);
        slack += 1e-5f * fabsf(next);  // a sum in another order rounds differently
      }
      if constexpr (Access::kCombine == Combine::kM2) value = moments.m2(count);
      if constexpr (Access::kCombine == Combine::kSumExp) value = exponentials.sum;
    }
    const Spot spot =
        Access::kHeadRows ? Access::spot(row, left, n) : Spot{row_of<Access>(it.inputs, output, row), column};
    const auto got = *Access::address(output, batch, spot.row, spot.column);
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
  for (int i = 0; i < Product::kAccumulators; ++i) {
    it.products[i] = poisoned(sizeof(typename Product::Accumulator) * it.batch * it.m * it.n);
  }
  multiply<Product><<<kBlocks, kThreads>>>(it);
  expect<Product><<<kBlocks, kThreads>>>(it);
  ((compare<typename Outputs::template At<O>><<<kBlocks, kThreads>>>(it, O, counter)), ...);
  require(cudaGetLastError());
  require(cudaMemcpy(&wrong, counter, sizeof(wrong), cudaMemcpyDeviceToHost));
  for (void* memory : it.expected) require(cudaFree(memory));
  for (void* memory : it.products) require(cudaFree(memory));
  return wrong;
}

}  // namespace cutlass_backend::standalone
