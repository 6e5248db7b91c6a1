// CUTLASS 2.x's main loop and EVT epilogue, in a kernel that needs no host code. It runs on any card from Turing on.
#pragma once

#include <cutlass_backend/math.cuh>
#include <cutlass_backend/sm80/parts.cuh>
#include <cutlass_backend/sm80/visitor.cuh>
#include <cutlass_backend/tile_order.cuh>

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
      const Cell cell = nth_tile(work, division, tile);
      const int row = cell.row * Config::kTileM, column = cell.column * Config::kTileN;
      const auto a = operand<typename Mma::IteratorA, Config::kAKMajor>(arguments.slots[kA].bound, cell.batch,
                                                                        {work.m, work.k}, {row, 0});
      const auto b = operand<typename Mma::IteratorB, Config::kBKMajor>(arguments.slots[kB].bound, cell.batch,
                                                                        {work.k, work.n}, {0, column});
      typename Mma::FragmentC acc;
      acc.clear();
      Mma(shared.mainloop, thread, warp, lane)(division.steps, acc, a, b, acc);
      Epilogue(arguments, shared.epilogue, thread, warp, lane)(acc, {row, column, cell.batch}, work, thread);
      __syncthreads();  // the next tile's operands overwrite the exchange
    }
  }

 private:
  template <class Iterator, bool KMajor>
  CB_DEVICE static Iterator operand(const Bound& tensor, int batch, cutlass::MatrixCoord extent,
                                    cutlass::MatrixCoord first) {
    const typename Iterator::Layout layout(KMajor ? tensor.view.row.stride : tensor.view.column.stride);
    auto* start = static_cast<typename Iterator::Element*>(tensor.datum.pointer) + batch * tensor.view.batch.stride;
    return Iterator(typename Iterator::Params(layout), start, extent, threadIdx.x, first);
  }
};

}  // namespace cutlass_backend::sm80
