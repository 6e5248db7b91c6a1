// CUTLASS 2.x's main loop and EVT epilogue, in a kernel that needs no host code. It runs on any card from Turing on.
#pragma once

#include <cutlass_backend/math.cuh>
#include <cutlass_backend/sm80/parts.cuh>
#include <cutlass_backend/sm80/visitor.cuh>

namespace cutlass_backend::sm80 {

template <class Config, class Functor>
class Kernel {
  using Mma = typename Mainloop<Config>::Mma;
  using Visit = Visitor<typename Exchange<Mma>::ThreadMap, Functor>;
  // One buffer, and steps that are not unrolled: the functor is compiled once for each run of a step.
  using Epilogue = threadblock::EpilogueWithVisitorCallbacks<Exchange<Mma>, Visit, 1, false>;

  union Shared {
    typename Mma::SharedStorage mainloop;
    typename Epilogue::SharedStorage epilogue;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  static constexpr int kThreads = Mma::WarpCount::kCount * 32;
  // Far more than fit at once: but for huge outputs a block has one tile, and the hardware balances the load.
  static constexpr int kBlocksPerSm = 256;

 public:
  using Arguments = typename Visit::Params;

  CB_ANYWHERE static constexpr Manifest manifest() {
    return {kThreads,       sizeof(Shared), 1, kBlocksPerSm, Config::kTileM,
            Config::kTileN, Config::kTileK, 0, Form::kSingle};
  }

  CB_DEVICE static void run(const Arguments& arguments) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Work& work = arguments.work;
    const Division& division = arguments.division;
    const int thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), lane = thread % 32;

    wait_for_previous_kernel();
    for (unsigned tile = blockIdx.x; tile < division.whole; tile += gridDim.x) {
      const cutlass::gemm::GemmCoord origin = locate(work, division, tile);
      const auto a = operand<typename Mma::IteratorA, Config::kAKMajor>(arguments.slots[0].bound, origin.k(),
                                                                        {work.m, work.k}, {origin.m(), 0});
      const auto b = operand<typename Mma::IteratorB, Config::kBKMajor>(arguments.slots[1].bound, origin.k(),
                                                                        {work.k, work.n}, {0, origin.n()});
      typename Mma::FragmentC acc;
      acc.clear();
      Mma(shared.mainloop, thread, warp, lane)(division.steps, acc, a, b, acc);
      Epilogue(arguments, shared.epilogue, thread, warp, lane)(acc, origin, work, thread);
      __syncthreads();  // the next tile's operands overwrite the exchange
    }
  }

 private:
  // A tile's first row and column, and its batch. Tiles come in bands `swizzle` thick, so that those in flight at one
  // time share most of their operands in L2.
  CB_DEVICE static cutlass::gemm::GemmCoord locate(const Work& work, const Division& division, unsigned index) {
    const unsigned length = work.along_n ? division.columns : division.rows;
    const unsigned breadth = work.along_n ? division.rows : division.columns;
    const unsigned batch = index / (length * breadth), tile = index % (length * breadth);
    const unsigned swizzle = min(static_cast<unsigned>(work.swizzle), breadth);
    const unsigned band = tile / (swizzle * length), within = tile % (swizzle * length);
    const unsigned thickness = min(swizzle, breadth - band * swizzle);
    const int along = within / thickness, across = band * swizzle + within % thickness;
    return {(work.along_n ? across : along) * Config::kTileM, (work.along_n ? along : across) * Config::kTileN,
            static_cast<int>(batch)};
  }

  template <class Iterator, bool KMajor>
  CB_DEVICE static Iterator operand(const Bound& tensor, int batch, cutlass::MatrixCoord extent,
                                    cutlass::MatrixCoord first) {
    const typename Iterator::Layout layout(KMajor ? tensor.view.row.stride : tensor.view.column.stride);
    auto* start = static_cast<typename Iterator::Element*>(tensor.datum.pointer) + batch * tensor.view.batch.stride;
    return Iterator(typename Iterator::Params(layout), start, extent, threadIdx.x, first);
  }
};

}  // namespace cutlass_backend::sm80
