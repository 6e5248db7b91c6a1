// EVT nodes of our own, for what the stock ones cannot do: a functor with typed inputs and several outputs, loads
// and stores with any indexing, and reductions with no atomics.
#pragma once

// clang-format off: CUTLASS's fusion headers rely on the builder's includes
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
// clang-format on
#include <cutlass_backend/native.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::collective {

namespace fusion = cutlass::epilogue::fusion;

// A node with no state, whose whole behaviour is the visit() of `Callbacks`.
template <class Callbacks>
struct Stateless : fusion::Sm90VisitorImpl<> {
  using fusion::Sm90VisitorImpl<>::Sm90VisitorImpl;

  template <bool ReferenceSrc, class Args>
  CB_DEVICE Callbacks get_consumer_store_callbacks(const Args&) {
    return {};
  }
};

// Applies the generated functor. Each element of the result holds all of the functor's outputs.
template <class Functor, class = typename Functor::Outputs::Positions>
struct Apply;

template <class Functor, int... O>
struct Apply<Functor, Indices<O...>> : fusion::EmptyConsumerStoreCallbacks {
  struct alignas(4) Results : Tuple<Wide<typename Functor::Outputs::template At<O>::Element>...> {};

  template <int N, class... Inputs>
  CB_DEVICE auto visit(const cutlass::Array<float, N>& acc, int, int, int, const Inputs&... inputs) {
    return compute(acc, widened(inputs)...);
  }

 private:
  template <int N, class... Inputs>
  CB_DEVICE static auto compute(const cutlass::Array<float, N>& acc, const Inputs&... inputs) {
    cutlass::Array<Results, N> results;
#pragma unroll
    for (int i = 0; i < N; ++i) Functor::apply(acc[i], inputs[i]..., at<O>(results[i])...);
    return results;
  }

  template <class T, int N>
  CB_DEVICE static auto widened(const cutlass::Array<T, N>& values) {
    return cutlass::NumericArrayConverter<float, T, N>{}(values);
  }
  template <class T, int N>
  CB_DEVICE static const auto& widened(const Values<T, N>& values) {
    return values;
  }
};

// Takes one floating-point output from Apply's results, as a T.
template <int Index, class T>
struct Pick : fusion::EmptyConsumerStoreCallbacks {
  template <class Results, int N>
  CB_DEVICE auto visit(const cutlass::Array<Results, N>& results, int, int, int) {
    cutlass::Array<float, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = at<Index>(results[i]);
    return cutlass::NumericArrayConverter<T, float, N>{}(values);
  }
};

// A node in which each thread reaches global memory on its own, as `Visit<Place>` says.
template <template <class> class Visit>
struct Direct {
  struct SharedStorage {};
  using Arguments = Bound;
  using Params = Bound;

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) {
    return 0;
  }

  CB_ANYWHERE Direct() {}
  CB_ANYWHERE Direct(const Params& params, const SharedStorage&) : tensor(&params) {}

  CB_DEVICE bool is_producer_load_needed() const { return false; }
  CB_DEVICE bool is_C_load_needed() const { return false; }

  template <class Args>
  CB_DEVICE auto get_producer_load_callbacks(const Args&) {
    return fusion::EmptyProducerLoadCallbacks{};
  }

  // Where a thread's elements lie in the output.
  template <class Coordinates>
  struct Place {
    // A subtile holds kValues of them, and kBands subtiles lie above one another.
    static constexpr int kBands = decltype(cute::size<3>(Coordinates{}))::value;
    static constexpr int kValues = decltype(cute::size(Coordinates{}(cute::_, cute::_, cute::_, 0, 0)))::value;

    const Bound* tensor;
    Coordinates relative;
    int m, n, batch, first_row, first_column;

    CB_DEVICE int2 locate(int index, int epi_m, int epi_n) const {
      const auto at = relative(cute::_, cute::_, cute::_, epi_m, epi_n)(index);
      return {first_row + static_cast<int>(cute::get<0>(at)), first_column + static_cast<int>(cute::get<1>(at))};
    }
  };

  template <bool ReferenceSrc, class Args>
  CB_DEVICE auto get_consumer_store_callbacks(const Args& args) {
    using cute::get;
    using Here = Place<decltype(args.tCcD)>;
    const int m = get<0>(args.problem_shape_mnkl), n = get<1>(args.problem_shape_mnkl);
    const int batch = get<3>(args.tile_coord_mnkl);
    const int row = m - get<0>(args.residue_tCcD), column = n - get<1>(args.residue_tCcD);
    return Visit<Here>{{}, Here{tensor, args.tCcD, m, n, batch, row, column}};
  }

  const Bound* tensor;
};

// Indices are clamped to the problem's edge: what is read past it is never stored.
template <class Access>
struct Gather {
  template <class Place>
  struct Visit : fusion::EmptyConsumerStoreCallbacks {
    Place place;

    template <int N>
    CB_DEVICE auto visit(const cutlass::Array<float, N>&, int epi_v, int epi_m, int epi_n) {
      Values<Wide<typename Access::Element>, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int2 at = place.locate(epi_v * N + i, epi_m, epi_n);
        values[i] = Access::load(*place.tensor, place.batch, min(at.x, place.m - 1), min(at.y, place.n - 1));
      }
      return values;
    }
  };
};

template <class Access, int Index>
struct Scatter {
  template <class Place>
  struct Visit : fusion::EmptyConsumerStoreCallbacks {
    Place place;

    template <class Results, int N>
    CB_DEVICE void visit(const cutlass::Array<Results, N>& results, int epi_v, int epi_m, int epi_n) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int2 to = place.locate(epi_v * N + i, epi_m, epi_n);
        if (to.x < place.m && to.y < place.n) {
          *Access::address(*place.tensor, place.batch, to.x, to.y) =
              narrow<typename Access::Element>(at<Index>(results[i]));
        }
      }
    }
  };
};

// A fragment is a warp's 16 rows of one subtile, in the accumulator's layout. The collective goes down each column of
// subtiles before the next, so every band of rows has a reducer of its own.
template <class Access, int Index>
struct Reduce {
  template <class Place>
  struct Visit : fusion::EmptyConsumerStoreCallbacks {
    Place place;
    Reducer<Access> reducers[Place::kBands];

    template <class Results, int N>
    CB_DEVICE void visit(const cutlass::Array<Results, N>& results, int, int epi_m, int epi_n) {
      static_assert(N == Place::kValues);
      Values<float, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = at<Index>(results[i]);
      const int lane = threadIdx.x % 32;
      const int2 first = place.locate(0, epi_m, epi_n);
      const int row = first.x - pair_row(0, lane), column = first.y - pair_column(0, lane);
      const bool ends_group = (epi_n + 1) * 2 * N % kGroupColumns == 0;
      reducers[epi_m].take(*place.tensor, {place.batch, row, column, place.m, place.n, lane}, values, ends_group);
    }
  };
};

}  // namespace cutlass_backend::collective
