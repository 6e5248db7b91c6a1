// What a block computes next.
//
// Clusters take jobs round-robin: first whole tiles, then pieces of the tail's tiles (see Division).
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>
#include <cutlass_backend/tile_order.cuh>

namespace cutlass_backend::lean {

// Some steps along K of one tile. A job of no steps ends a block's work.
struct Job {
  unsigned tile, first_step, steps;
  // If the tile is split: its pieces, where in the workspace their partial sums start, and which one this is.
  unsigned pieces = 1, first_partial = 0, piece = 0;
};

template <class G>
struct Scheduler {
  const Work& work;
  const Division& division;
  const int rank;  // of this block in its cluster

  CB_DEVICE unsigned first() const { return blockIdx.x / G::kClusterSize; }
  CB_DEVICE unsigned stride() const { return gridDim.x / G::kClusterSize; }

  CB_DEVICE Job job(unsigned index) const {
    if (index < division.whole) return {index, 0, division.steps};
    if (!G::kSplitsK || !division.tail) return {};
    return division.pieces ? split_k(index - division.whole) : stream_k(index - division.whole);
  }

  // At a ragged edge a block's tile may lie wholly outside. It is computed all the same, from TMA's zero fill,
  // because its neighbour needs its half of the multicast.
  CB_DEVICE Origin locate(unsigned index) const {
    auto [batch, row, column] = nth_tile(work, division, index);
    int part = 0;
    if constexpr (G::kForm == Form::kSiblings) {
#pragma unroll
      for (int i = 0; i + 1 < G::kParts; ++i) {
        const int width = ceil_div(work.extents[i], G::kTileN * G::kClusterN);
        if (part == i && column >= width) column -= width, ++part;
      }
    }
    row = row * G::kClusterM + (G::kClusterM > 1 ? rank : 0);
    column = column * G::kClusterN + (G::kClusterN > 1 ? rank : 0);
    return {part, batch, row * G::kTileM, column * G::kOutputN};
  }

  // The columns of a part's output.
  CB_DEVICE int width(int part) const {
    return G::kForm == Form::kGated || G::kForm == Form::kSiblings ? work.extents[part] : work.n;
  }

 private:
  // The same piece of every tile comes before the next, so that blocks that run together read the same part of K.
  CB_DEVICE Job split_k(unsigned index) const {
    const unsigned piece = index / division.tail, tile = index - piece * division.tail, start = piece * division.span;
    if (piece >= division.pieces) return {};
    const unsigned steps = min(division.span, division.steps - start);
    return {division.whole + tile, start, steps, division.pieces, tile * division.pieces, piece};
  }

  // Each cluster has one span of the tail's steps. That is at most two jobs, as it may cross into a second tile.
  CB_DEVICE Job stream_k(unsigned index) const {
    const unsigned span = division.span, steps = division.steps, share = first();
    const unsigned tile = share * span / steps + index / stride();
    const unsigned start = max(share * span, tile * steps), end = min((share + 1) * span, (tile + 1) * steps);
    if (tile >= division.tail || start >= end) return {};
    const unsigned lowest = tile * steps / span, highest = ((tile + 1) * steps - 1) / span;
    return {division.whole + tile, start - tile * steps, end - start,
            highest - lowest + 1,  lowest + tile,        share - lowest};
  }
};

}  // namespace cutlass_backend::lean
