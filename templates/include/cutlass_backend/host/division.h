// Counts a call's tiles, and shares them out among the clusters. lean/scheduler.cuh follows the result.
#pragma once

#include <cutlass_backend/manifest.cuh>

namespace cutlass_backend {

class Divider {
 public:
  Divider(const Manifest& manifest, const Call& call) : manifest_(manifest) {
    const Work& work = call.work;
    Division& d = division;
    const bool siblings = manifest.form == Form::kSiblings;
    d.rows = siblings && manifest.joins_rows ? of_parts(work, manifest.cluster_m) : pieces(work.m, manifest.cluster_m);
    d.columns =
        siblings && !manifest.joins_rows ? of_parts(work, manifest.cluster_n) : pieces(work.n, manifest.cluster_n);
    d.steps = manifest.form == Form::kSummed ? of_parts(work, manifest.tile_k) : pieces(work.k, manifest.tile_k);
    d.steps += manifest.adapter_steps;
    const unsigned tiles = (manifest.ragged_rows ? most_row_tiles(work, d.rows) : d.rows * work.batch) * d.columns;
    const unsigned resident = call.sm_count * manifest.blocks_per_sm / manifest.cluster_size;

    d.tail = manifest.partial_bytes && work.splits != 1 && d.steps < kMostSteps ? tiles % resident : 0;
    d.whole = tiles - d.tail;
    unsigned shares = 0;
    if (d.tail && work.splits == kStreamK) {
      d.span = pieces(d.tail * d.steps, resident < d.tail * kMostSharers ? resident : d.tail * kMostSharers);
      shares = pieces(d.tail * d.steps, d.span);
      partials_ = shares + d.tail;
    } else if (d.tail) {
      d.span = pieces(d.steps, work.splits < kMostPieces ? work.splits : kMostPieces);
      d.pieces = pieces(d.steps, d.span);
      partials_ = shares = d.tail * d.pieces;
    }
    clusters = d.whole + shares < resident ? d.whole + shares : resident;
    if (manifest.row_width) {  // the tiles of a row wait for one another, so they must be in one wave
      clusters -= clusters % d.columns;
      exchanges_ = 1ll * work.batch * pieces(work.m, kExchangeRows);
    }
  }

  long long workspace_bytes() const {
    if (exchanges_) return exchanges_ * manifest_.exchange_bytes;
    return manifest_.cluster_size * (1ll * division.tail * kCounterBytes + 1ll * partials_ * manifest_.partial_bytes);
  }

  Division division{};
  unsigned clusters;

 private:
  static constexpr unsigned kMostSteps = 1 << 20;  // so that the tail's steps can be counted in 32 bits
  static constexpr int kMostPieces = 255;          // a counter has eight bits
  static constexpr unsigned kMostSharers = 8;      // one warp adds up all of its strip's pieces, one after another

  static unsigned pieces(unsigned size, unsigned piece) { return (size + piece - 1) / piece; }
  // Each group's end may cut one tile in two, but no tile is empty.
  static unsigned most_row_tiles(const Work& work, unsigned uncut) {
    return uncut + work.batch < unsigned(work.m) ? uncut + work.batch : work.m;
  }
  static unsigned of_parts(const Work& work, unsigned piece) {
    unsigned total = 0;
    for (const int extent : work.extents) total += pieces(extent, piece);
    return total;
  }

  const Manifest& manifest_;
  unsigned partials_ = 0;
  long long exchanges_ = 0;
};

}  // namespace cutlass_backend
