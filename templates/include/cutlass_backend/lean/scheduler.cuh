// Which tile a block computes next.
//
// Clusters take tiles round-robin. The walk cuts the output into bands `swizzle` tiles thick and follows them back and
// forth, so that tiles in flight at one time share most of their operands in L2.
#pragma once

#include <cutlass_backend/abi.h>
#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>

namespace cutlass_backend::lean {

template <class G>
struct Scheduler {
  const Work& work;
  const int rank;  // of this block in its cluster
  const unsigned rows = ceil_div(work.m, G::kTileM* G::kClusterM);
  const unsigned columns = ceil_div(work.n, G::kTileN* G::kClusterN);

  CB_DEVICE unsigned first() const { return blockIdx.x / G::kClusterSize; }
  CB_DEVICE unsigned stride() const { return gridDim.x / G::kClusterSize; }
  CB_DEVICE unsigned count() const { return rows * columns * work.batch; }

  // At a ragged edge a block's tile may lie wholly outside. It is computed all the same, from TMA's zero fill,
  // because its neighbour needs its half of the multicast.
  CB_DEVICE Origin locate(unsigned index) const {
    const unsigned batch = index / (rows * columns), tile = index - batch * rows * columns;
    const unsigned length = work.along_n ? columns : rows, breadth = work.along_n ? rows : columns;
    const unsigned swizzle = min(static_cast<unsigned>(work.swizzle), breadth);
    const unsigned band = tile / (swizzle * length), within = tile - band * swizzle * length;
    const unsigned thickness = min(swizzle, breadth - band * swizzle);
    const unsigned step = within / thickness;
    const int across = band * swizzle + within - step * thickness;
    const int along = band % 2 ? length - 1 - step : step;
    const int row = (work.along_n ? across : along) * G::kClusterM + (G::kClusterM > 1 ? rank : 0);
    const int column = (work.along_n ? along : across) * G::kClusterN + (G::kClusterN > 1 ? rank : 0);
    return {static_cast<int>(batch), row * G::kTileM, column * G::kTileN};
  }
};

}  // namespace cutlass_backend::lean
