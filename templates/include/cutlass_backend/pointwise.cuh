// An epilogue on its own, applied to a product that is already in memory. It serves the sizes and addresses that no
// fused kernel was tuned for, so it assumes nothing about alignment. The product takes A's slot, and a gate's second
// product B's.
#pragma once

#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/math.cuh>
#include <cutlass_backend/run.cuh>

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

  static constexpr int kThreads = 128;
  static constexpr int kOutputs = kOperands + sizeof...(I);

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
      const bool misaligned = (is_misaligned<Matrix>(slots[P].bound, place) | ...) |
                              (false | ... | is_misaligned<Input<I>>(slots[kOperands + I].bound, place)) |
                              (is_misaligned<Output<O>>(slots[kOutputs + O].bound, place) | ...);
      wait_for_previous_kernel();
      if (place.length == kRun && !misaligned) {
        process<true>(slots, place);
      } else {
        process<false>(slots, place);
      }
    }
  }

 private:
  template <bool Whole>
  CB_DEVICE static void process(const Slot* slots, Place place) {
    const auto outputs = apply_to_runs<Functor>(Indices<O...>{}, load_run<Matrix>(slots[P].bound, place, Whole)...,
                                                load_run<Input<I>>(slots[kOperands + I].bound, place, Whole)...);
    (store_run<Output<O>>(slots[kOutputs + O].bound, place, Whole, at<O>(outputs)), ...);
  }
};

}  // namespace cutlass_backend::pointwise
