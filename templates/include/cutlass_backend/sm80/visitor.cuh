// The epilogue as one visitor of CUTLASS 2.x's EVT: it loads typed inputs with any indexing, applies the functor, and
// stores every output. A run moves as one vector if its address allows, so one kernel serves every alignment.
#pragma once

#include <cutlass_backend/access.cuh>
#include <cutlass_backend/manifest.cuh>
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

  static constexpr int kRun = ThreadMap::kElementsPerAccess;
  static constexpr int kRuns = ThreadMap::Iterations::kCount;  // of one thread in one step

  // An input waits in registers as it was stored, so that nothing depends on the load until the exchange is over.
  template <class Access>
  using Run = Vector<Select<Access::kInMemory, Wide<typename Access::Element>, typename Access::Element>, kRun>;

  struct Place {
    int batch, row, column;
  };

 public:
  using Params = cutlass_backend::Params<kOperands + sizeof...(I) + sizeof...(O)>;
  using Arguments = Params;
  struct SharedStorage {};

  class Callbacks {
   public:
    CB_DEVICE Callbacks(const Params& params, Place first) : params_(params), first_(first) {}

    CB_DEVICE void begin_step(int step) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        ((at<I>(inputs_[run]) = load<Input<I>>(params_.slots[kOperands + I].bound, locate(step, run))), ...);
      }
    }

    template <class Accumulators>
    CB_DEVICE void visit(int step, int, int, int run, const Accumulators& acc) {
      const Place place = locate(step, run);
      if (place.row >= params_.work.m || place.column >= params_.work.n) return;
      Tuple<Run<Output<O>>...> outputs;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        Tuple<Wide<typename Output<O>::Element>...> results;
        Functor::apply(acc[i], widen(at<I>(inputs_[run]).elements[i])..., at<O>(results)...);
        ((at<O>(outputs).elements[i] = narrow<typename Output<O>::Element>(at<O>(results))), ...);
      }
      (store<Output<O>>(params_.slots[kOperands + sizeof...(I) + O].bound, place, at<O>(outputs)), ...);
    }

    CB_DEVICE void begin_epilogue() {}
    CB_DEVICE void begin_row(int) {}
    CB_DEVICE void end_row(int) {}
    CB_DEVICE void end_step(int) {}
    CB_DEVICE void end_epilogue() {}

   private:
    CB_DEVICE Place locate(int step, int run) const {
      const cutlass::MatrixCoord offset = ThreadMap::iteration_offset(run);
      return {first_.batch, first_.row + step * ThreadMap::Shape::kRow + offset.row(), first_.column + offset.column()};
    }

    template <class Access>
    CB_DEVICE bool is_vector(const void* address, Place place) const {
      return Access::kColumn == Step::kUnit && place.column + kRun <= params_.work.n &&
             reinterpret_cast<i64>(address) % alignof(Run<Access>) == 0;
    }

    // Indices are clamped to the problem's edge: what is read past it is never stored.
    template <class Access>
    CB_DEVICE Run<Access> load(const Bound& tensor, Place place) const {
      const int row = min(place.row, params_.work.m - 1);
      if constexpr (Access::kColumn == Step::kUnit) {
        const void* address = Access::address(tensor, place.batch, row, place.column);
        if (is_vector<Access>(address, place)) return *static_cast<const Run<Access>*>(address);
      }
      Run<Access> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if constexpr (Access::kInMemory) {
          run.elements[i] = *Access::address(tensor, place.batch, row, min(place.column + i, params_.work.n - 1));
        } else {
          run.elements[i] = Access::load(tensor, 0, 0, 0);
        }
      }
      return run;
    }

    template <class Access>
    CB_DEVICE void store(const Bound& tensor, Place place, const Run<Access>& run) const {
      void* address = Access::address(tensor, place.batch, place.row, place.column);
      if (is_vector<Access>(address, place)) {
        *static_cast<Run<Access>*>(address) = run;
        return;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (place.column + i < params_.work.n) {
          *Access::address(tensor, place.batch, place.row, place.column + i) = run.elements[i];
        }
      }
    }

    const Params& params_;
    const Place first_;
    Tuple<Run<Input<I>>...> inputs_[kRuns];
  };

  CB_DEVICE Visitor(const Params& params, const SharedStorage&) : params_(params) {}

  // `origin` is the tile's first row and column, and its batch.
  CB_DEVICE Callbacks get_callbacks(cutlass::gemm::GemmCoord origin, int thread, const Work&) const {
    const cutlass::MatrixCoord offset = ThreadMap::initial_offset(thread);
    return {params_, {origin.k(), origin.m() + offset.row(), origin.n() + offset.column()}};
  }

 private:
  const Params& params_;
};

}  // namespace cutlass_backend::sm80
