// The order in which tiles are computed. The output is cut into bands `swizzle` tiles thick, which are followed
// back and forth, so that tiles in flight at one time share most of their operands in L2.
#pragma once

#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/meta.cuh>

namespace cutlass_backend {

// A cluster's tile, counted in such tiles.
struct Cell {
  int batch, row, column;
};

CB_DEVICE Cell nth_tile(const Work& work, const Division& division, unsigned index) {
  const unsigned rows = division.rows, columns = division.columns;
  const unsigned batch = index / (rows * columns), tile = index - batch * rows * columns;
  const unsigned length = work.along_n ? columns : rows, breadth = work.along_n ? rows : columns;
  const unsigned swizzle = min(static_cast<unsigned>(work.swizzle), breadth);
  const unsigned band = tile / (swizzle * length), within = tile - band * swizzle * length;
  const unsigned thickness = min(swizzle, breadth - band * swizzle);
  const unsigned step = within / thickness;
  const int across = band * swizzle + within - step * thickness;
  const int along = band % 2 ? length - 1 - step : step;
  return {static_cast<int>(batch), work.along_n ? across : along, work.along_n ? along : across};
}

}  // namespace cutlass_backend
