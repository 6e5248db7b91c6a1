// What a block computes next.
//
// Clusters take jobs round-robin: first whole tiles, then pieces of the tail's tiles (see Division).
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/groups.cuh>
#include <cutlass_backend/tile_order.cuh>

namespace cutlass_backend::lean {

// Some steps along K of one tile. A job of no steps ends a block's work.
struct Job {
  unsigned tile, first_step, steps;
  // If the tile is split: its pieces, where in the workspace their partial sums start, and which one this is.
  unsigned pieces = 1, first_partial = 0, piece = 0;
};

template <class G>
struct DenseScheduler {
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

  CB_DEVICE Origin locate(unsigned index) const { return place(nth_tile(work, division, index)); }

  // The rows that a tile may store, and the terms that a batch's tiles sum.
  CB_DEVICE Span rows(Origin tile) const { return {0, height(tile.part)}; }
  CB_DEVICE Span terms(int) const { return {0, work.k}; }

  // The rows and the columns of a part's output.
  CB_DEVICE int height(int part) const { return G::kJoinsRows ? work.extents[part] : work.m; }
  CB_DEVICE int width(int part) const {
    return !G::kJoinsRows && (G::kForm == Form::kGated || G::kForm == Form::kSiblings) ? work.extents[part] : work.n;
  }

 protected:
  // This block's tile in its cluster's. At a ragged edge it may lie wholly outside. It is computed all the same, from
  // TMA's zero fill, because its neighbour needs its half of the multicast.
  CB_DEVICE Origin place(Cell cell) const {
    auto [batch, row, column] = cell;
    int part = 0;
    if constexpr (G::kForm == Form::kSiblings) {
      constexpr int kSide = G::kJoinsRows ? G::kTileM * G::kClusterM : G::kTileN * G::kClusterN;
      int& joined = G::kJoinsRows ? row : column;
#pragma unroll
      for (int i = 0; i + 1 < G::kParts; ++i) {
        const int tiles = ceil_div(work.extents[i], kSide);
        if (part == i && joined >= tiles) joined -= tiles, ++part;
      }
    }
    row = row * G::kClusterM + (G::kClusterM > 1 ? rank : 0);
    column = column * G::kClusterN + (G::kClusterN > 1 ? rank : 0);
    return {part, batch, row * G::kOutputM, column * G::kOutputN};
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

// Each group is cut into tiles of its own, so an empty group of rows costs nothing. The rows past the last offset are
// one more group, whose batch is out of range: TMA fills its only step with zeros, and the epilogue runs on those.
// An empty group of terms gets such a step too.
template <class G>
struct GroupedScheduler : DenseScheduler<G> {
  using Base = DenseScheduler<G>;
  using Base::division, Base::work;

  const GroupTable<G>& groups;

  CB_DEVICE Job job(unsigned index) const {
    if constexpr (G::kRaggedRows) {
      if (index < groups.first_tile[G::kGroups] * division.columns) return {index, 0, division.steps};
      return {index, 0, index < groups.first_tile[G::kGroups + 1] * division.columns};
    } else {
      if (index >= division.whole) return {};
      const Span span = terms(index / (division.rows * division.columns));
      const int start = G::kClearsTerms ? span.start / G::kTileK * G::kTileK : span.start;
      return {index, 0, unsigned(max(ceil_div(span.end - start, G::kTileK), 1))};
    }
  }

  CB_DEVICE Origin locate(unsigned index) const {
    if constexpr (G::kRaggedK) return Base::locate(index);
    const int group = groups.owner(index / division.columns);
    const unsigned first = groups.first_tile[group];
    const Division own{groups.first_tile[group + 1] - first, division.columns};
    const Origin within = Base::place(nth_tile(work, own, index - first * division.columns));
    return {within.part, group, groups.start[group] + within.row, within.column};
  }

  CB_DEVICE Span rows(Origin tile) const { return G::kRaggedRows ? groups.span(tile.batch) : Base::rows(tile); }
  CB_DEVICE Span terms(int group) const {
    return G::kRaggedK ? groups.span(group) : group < G::kGroups ? Base::terms(group) : Span{};
  }
};

template <class G>
using Scheduler = Select<G::kGrouped, DenseScheduler<G>, GroupedScheduler<G>>;

}  // namespace cutlass_backend::lean
