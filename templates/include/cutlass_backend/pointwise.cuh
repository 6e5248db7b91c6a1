// An epilogue on its own, applied to a product that is already in memory. It serves the sizes and addresses that no
// fused kernel was tuned for, so it assumes nothing about alignment. The product takes A's slot, and B's is unused.
#pragma once

#include <cutlass_backend/access.cuh>
#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/math.cuh>

namespace cutlass_backend::pointwise {

template <class Product, class Functor, class = typename Functor::Inputs::Positions,
          class = typename Functor::Outputs::Positions>
class Kernel;

template <class Product, class Functor, int... I, int... O>
class Kernel<Product, Functor, Indices<I...>, Indices<O...>> {
  template <int Index>
  using Input = typename Functor::Inputs::template At<Index>;
  template <int Index>
  using Output = typename Functor::Outputs::template At<Index>;
  template <class Access>
  using Run = Values<Wide<typename Access::Element>, 8>;

  static constexpr int kThreads = 256, kRun = 8;
  static constexpr int kOutputs = kOperands + sizeof...(I);

  // Where one thread's run of neighbouring elements starts, and how many of them exist.
  struct Place {
    int batch, row, column, length;
  };

 public:
  using Arguments = Params<kOutputs + sizeof...(O)>;

  CB_ANYWHERE static constexpr Manifest manifest() { return {kThreads, 0, 1, 64, kThreads / 32, 32 * kRun, {}}; }

  CB_DEVICE static void run(const Arguments& arguments) {
    using Matrix = InMemory<Product, Step::kStrided, Step::kStrided, Step::kUnit, Align::kElement>;
    const Work& work = arguments.work;
    const unsigned per_row = ceil_div(work.n, kRun), per_batch = per_row * work.m, count = per_batch * work.batch;
    wait_for_previous_kernel();
    for (unsigned index = blockIdx.x * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads) {
      const int batch = work.batch > 1 ? index / per_batch : 0, rest = index - batch * per_batch;
      const int row = rest / per_row, column = (rest - row * per_row) * kRun;
      const Place place{batch, row, column, min(kRun, work.n - column)};
      Tuple<Run<Output<O>>...> results;
      compute(results, load<Matrix>(arguments.slots[0].bound, place),
              load<Input<I>>(arguments.slots[kOperands + I].bound, place)...);
      (store<Output<O>>(arguments.slots[kOutputs + O].bound, place, at<O>(results)), ...);
    }
  }

 private:
  template <class Results, class... Runs>
  CB_DEVICE static void compute(Results& results, const Runs&... runs) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) Functor::apply(runs[i]..., at<O>(results)[i]...);
  }

  // The run as one vector, or null if it is not whole, contiguous and aligned.
  template <class Access>
  CB_DEVICE static auto* as_vector(const Bound& tensor, Place place) {
    Vector<typename Access::Element, kRun>* vector = nullptr;
    if constexpr (Access::kColumn == Step::kUnit) {
      auto* first = Access::address(tensor, place.batch, place.row, place.column);
      if (place.length == kRun && reinterpret_cast<i64>(first) % 16 == 0) {
        vector = reinterpret_cast<decltype(vector)>(first);
      }
    }
    return vector;
  }

  template <class Access>
  CB_DEVICE static Run<Access> load(const Bound& tensor, Place place) {
    Run<Access> values;
    if (const auto* vector = as_vector<Access>(tensor, place)) {
      const auto stored = *vector;
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = widen(stored.elements[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values[i] = Access::load(tensor, place.batch, place.row, place.column + min(i, place.length - 1));
      }
    }
    return values;
  }

  template <class Access>
  CB_DEVICE static void store(const Bound& tensor, Place place, const Run<Access>& values) {
    using T = typename Access::Element;
    Vector<T, kRun> stored;
#pragma unroll
    for (int i = 0; i < kRun; ++i) stored.elements[i] = narrow<T>(values[i]);
    if (auto* vector = as_vector<Access>(tensor, place)) {
      *vector = stored;
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < place.length) *Access::address(tensor, place.batch, place.row, place.column + i) = stored.elements[i];
      }
    }
  }
};

}  // namespace cutlass_backend::pointwise
