// The epilogue as one visitor of CUTLASS 2.x's EVT: it loads typed inputs with any indexing, applies the functor, and
// stores every output. A run moves as one vector if its address allows, so one kernel serves every alignment.
#pragma once

#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/run.cuh>
#include <cutlass_backend/sm80/arch.cuh>

namespace cutlass_backend::sm80 {

template <class ThreadMap, class Functor, class = typename Functor::Inputs::Positions,
          class = typename Functor::Outputs::Positions>
class Visitor;

template <class ThreadMap, class Functor, int... I, int... O>
class Visitor<ThreadMap, Functor, Indices<I...>, Indices<O...>> {
  template <int Index>
  using Input = typename Functor::Inputs::template At<Index>;
  template <int Index>
  using Output = typename Functor::Outputs::template At<Index>;

  static constexpr int kRuns = ThreadMap::Iterations::kCount;  // of one thread in one step

 public:
  using Params = cutlass_backend::Params<kOperands + sizeof...(I) + sizeof...(O)>;
  using Arguments = Params;
  struct SharedStorage {};

  class Callbacks {
   public:
    CB_DEVICE Callbacks(const Params& params, int batch, cutlass::MatrixCoord first)
        : params_(params), batch_(batch), first_(first) {}

    // The loads are in flight during the exchange.
    CB_DEVICE void begin_step(int step) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Place place = clamp(locate(step, run));
        ((at<I>(inputs_[run]) = load<Input<I>>(params_.slots[kOperands + I].bound, place)), ...);
      }
    }

    template <class Sum>
    CB_DEVICE void visit(int step, int, int, int run, const cutlass::Array<Sum, kRun>& acc) {
      const cutlass::MatrixCoord start = locate(step, run);
      if (start.row() >= params_.work.m || start.column() >= params_.work.n) return;
      Vector<Sum, kRun> sums;
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums.elements[i] = acc[i];
      const auto outputs = apply_to_runs<Functor>(Indices<O...>{}, sums, at<I>(inputs_[run])...);
      (store<Output<O>>(params_.slots[kOperands + sizeof...(I) + O].bound, clamp(start), at<O>(outputs)), ...);
    }

    CB_DEVICE void begin_epilogue() {}
    CB_DEVICE void begin_row(int) {}
    CB_DEVICE void end_row(int) {}
    CB_DEVICE void end_step(int) {}
    CB_DEVICE void end_epilogue() {}

   private:
    CB_DEVICE cutlass::MatrixCoord locate(int step, int run) const {
      return first_ + cutlass::MatrixCoord(step * ThreadMap::Shape::kRow, 0) + ThreadMap::iteration_offset(run);
    }
    // What is read for a run past the problem's edge is never stored.
    CB_DEVICE Place clamp(cutlass::MatrixCoord start) const {
      const int row = min(start.row(), params_.work.m - 1), column = min(start.column(), params_.work.n - 1);
      return {batch_, row, column, min(kRun, params_.work.n - column)};
    }

    template <class Access>
    CB_DEVICE static Run<Access> load(const Bound& tensor, Place place) {
      return load_run<Access>(tensor, place, place.length == kRun && !is_misaligned<Access>(tensor, place));
    }
    template <class Access>
    CB_DEVICE static void store(const Bound& tensor, Place place, const Run<Access>& run) {
      store_run<Access>(tensor, place, place.length == kRun && !is_misaligned<Access>(tensor, place), run);
    }

    const Params& params_;
    const int batch_;
    const cutlass::MatrixCoord first_;
    Tuple<Run<Input<I>>...> inputs_[kRuns];
  };

  CB_DEVICE Visitor(const Params& params, const SharedStorage&) : params_(params) {}

  // `origin` is the tile's first row and column, and its batch.
  CB_DEVICE Callbacks get_callbacks(cutlass::gemm::GemmCoord origin, int thread, const Work&) const {
    return {params_, origin.k(), cutlass::MatrixCoord(origin.mn()) + ThreadMap::initial_offset(thread)};
  }

 private:
  const Params& params_;
};

}  // namespace cutlass_backend::sm80
