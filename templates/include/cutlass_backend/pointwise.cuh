// An epilogue on its own, applied to a product that is already in memory. It serves the sizes and addresses that no
// fused kernel was tuned for, so it assumes nothing about alignment. The product takes A's slot, and a gate's second
// product B's.
#pragma once

#include <cutlass_backend/access.cuh>
#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/math.cuh>

namespace cutlass_backend::pointwise {

template <class Product, class Accumulators, class Functor, class = typename Functor::Inputs::Positions,
          class = typename Functor::Outputs::Positions>
class Kernel;

template <class Product, class Functor, int... P, int... I, int... O>
class Kernel<Product, Indices<P...>, Functor, Indices<I...>, Indices<O...>> {
  template <int Index>
  using Input = typename Functor::Inputs::template At<Index>;
  template <int Index>
  using Output = typename Functor::Outputs::template At<Index>;
  using Matrix = InMemory<Product, Step::kStrided, Step::kStrided, Step::kUnit, Align::kElement>;

  static constexpr int kThreads = 128, kRun = 8;
  static constexpr int kOutputs = kOperands + sizeof...(I);

  template <class Access>
  using Run = Values<Wide<typename Access::Element>, kRun>;
  template <class Access>
  using Stored = Vector<typename Access::Element, kRun>;

  // Where one thread's run of neighbouring elements starts, and how many of them exist.
  struct Place {
    int batch, row, column, length;
  };

 public:
  using Arguments = Params<kOutputs + sizeof...(O)>;

  CB_ANYWHERE static constexpr Manifest manifest() {
    return {kThreads, 0, 1, 128, kThreads / 32, 32 * kRun, 1, 0, Form::kSingle};
  }

  CB_DEVICE static void run(const Arguments& arguments) {
    const Work& work = arguments.work;
    const Slot* slots = arguments.slots;
    const unsigned per_row = ceil_div(work.n, kRun), per_batch = per_row * work.m, count = per_batch * work.batch;
    for (unsigned index = blockIdx.x * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads) {
      const int batch = work.batch > 1 ? index / per_batch : 0, rest = index - batch * per_batch;
      const int row = rest / per_row, column = (rest - row * per_row) * kRun;
      const Place place{batch, row, column, min(kRun, work.n - column)};
      // One branch for all tensors, so that their loads are in flight together.
      const i64 addresses = (address<Matrix>(slots[P], place) | ...) |
                            (0 | ... | address<Input<I>>(slots[kOperands + I], place)) |
                            (address<Output<O>>(slots[kOutputs + O], place) | ...);
      wait_for_previous_kernel();
      if (place.length == kRun && addresses % 16 == 0) {
        process<true>(slots, place);
      } else {
        process<false>(slots, place);
      }
    }
  }

 private:
  // Where the run starts, if the tensor is contiguous along it.
  template <class Access>
  CB_DEVICE static i64 address(const Slot& slot, Place place) {
    if constexpr (Access::kColumn == Step::kUnit) {
      return reinterpret_cast<i64>(Access::address(slot.bound, place.batch, place.row, place.column));
    } else {
      return 0;
    }
  }

  template <bool Whole>
  CB_DEVICE static void process(const Slot* slots, Place place) {
    Tuple<Run<Output<O>>...> results;
    compute(results, load<Whole, Matrix>(slots[P], place)..., load<Whole, Input<I>>(slots[kOperands + I], place)...);
    (store<Whole, Output<O>>(slots[kOutputs + O], place, at<O>(results)), ...);
  }

  template <class Results, class... Runs>
  CB_DEVICE static void compute(Results& results, const Runs&... runs) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) Functor::apply(runs[i]..., at<O>(results)[i]...);
  }

  template <bool Whole, class Access>
  CB_DEVICE static Run<Access> load(const Slot& slot, Place place) {
    Run<Access> values;
    if constexpr (Whole && Access::kColumn == Step::kUnit) {
      const auto stored = *reinterpret_cast<const Stored<Access>*>(address<Access>(slot, place));
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = widen(stored.elements[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values[i] = Access::load(slot.bound, place.batch, place.row, place.column + min(i, place.length - 1));
      }
    }
    return values;
  }

  template <bool Whole, class Access>
  CB_DEVICE static void store(const Slot& slot, Place place, const Run<Access>& values) {
    Stored<Access> stored;
#pragma unroll
    for (int i = 0; i < kRun; ++i) stored.elements[i] = narrow<typename Access::Element>(values[i]);
    if constexpr (Whole && Access::kColumn == Step::kUnit) {
      *reinterpret_cast<Stored<Access>*>(address<Access>(slot, place)) = stored;
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < place.length)
          *Access::address(slot.bound, place.batch, place.row, place.column + i) = stored.elements[i];
      }
    }
  }
};

}  // namespace cutlass_backend::pointwise
