// A *run* is eight neighbours in a row, which one thread loads, takes through the functor, and stores.
#pragma once

#include <cutlass_backend/access.cuh>

namespace cutlass_backend {

constexpr int kRun = 8;

// Elements stay as they are stored, so that nothing waits for a load until the functor needs it.
template <class Access>
using Run = Vector<Select<Access::kInMemory, Wide<typename Access::Element>, typename Access::Element>, kRun>;

// Where a run starts, and how many of its elements exist: one at least.
struct Place {
  int batch, row, column, length;
};

// Whether the address keeps a contiguous run from moving as one vector.
template <class Access>
CB_DEVICE bool is_misaligned(const Bound& tensor, Place place) {
  if constexpr (Access::kColumn == Step::kUnit) {
    return reinterpret_cast<i64>(Access::address(tensor, place.batch, place.row, place.column)) % alignof(Run<Access>);
  } else {
    return false;
  }
}

// `whole` promises that all of the run exists, and that it is not misaligned.
template <class Access>
CB_DEVICE Run<Access> load_run(const Bound& tensor, Place place, bool whole) {
  if constexpr (Access::kColumn == Step::kUnit) {
    if (whole) return *reinterpret_cast<Run<Access>*>(Access::address(tensor, place.batch, place.row, place.column));
  }
  Run<Access> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if constexpr (Access::kInMemory) {
      run.elements[i] = *Access::address(tensor, place.batch, place.row, place.column + min(i, place.length - 1));
    } else {
      run.elements[i] = Access::load(tensor, place.batch, place.row, place.column + i);
    }
  }
  return run;
}

template <class Access>
CB_DEVICE void store_run(const Bound& tensor, Place place, bool whole, const Run<Access>& run) {
  if (Access::kColumn == Step::kUnit && whole) {
    *reinterpret_cast<Run<Access>*>(Access::address(tensor, place.batch, place.row, place.column)) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < place.length) *Access::address(tensor, place.batch, place.row, place.column + i) = run.elements[i];
  }
}

// Returns a run for each output. The arguments are runs of the accumulators, then of the inputs.
template <class Functor, int... O, class... Arguments>
CB_DEVICE auto apply_to_runs(Indices<O...>, const Arguments&... arguments) {
  using Outputs = typename Functor::Outputs;
  Tuple<Run<typename Outputs::template At<O>>...> runs;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    Tuple<Wide<typename Outputs::template At<O>::Element>...> results;
    Functor::apply(widen(arguments.elements[i])..., at<O>(results)...);
    ((at<O>(runs).elements[i] = narrow<typename Outputs::template At<O>::Element>(at<O>(results))), ...);
  }
  return runs;
}

}  // namespace cutlass_backend
