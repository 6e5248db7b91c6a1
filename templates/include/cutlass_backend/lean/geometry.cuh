// Sizes that follow from a kernel's configuration.
//
// A block has one producer warpgroup and two consumer warpgroups. Under ping-pong each consumer has a tile to itself;
// under the cooperative schedule they split one tile's rows. A consumer's rows are one or two *slabs* of 64, the
// height of a WGMMA, of which each warp owns 16. The epilogue works in *chunks*: one warp's 16 rows by kChunkN columns.
#pragma once

#include <cutlass_backend/meta.cuh>

namespace cutlass_backend::lean {

constexpr int kThreads = 384;
constexpr int kConsumerWarps = 8;
constexpr int kTileK = 64;  // 128 bytes, the widest swizzle
constexpr int kSlabM = 64;
constexpr int kChunkM = 16;

template <class Config>
struct Geometry : Config {
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;
  static constexpr int kGroupM = Config::kPingPong ? Config::kTileM : Config::kTileM / 2;
  static constexpr int kSlabs = kGroupM / kSlabM;
  static constexpr int kChunks = kSlabs * Config::kTileN / Config::kChunkN;
  static constexpr int kChunkValues = Config::kChunkN / 2;  // for each thread

  using Accumulators = float[kSlabs][Config::kTileN / 2];

  static_assert(kClusterSize <= 2 && kGroupM % kSlabM == 0 && Config::kTileN % Config::kChunkN == 0);
};

// The first element of a piece of the output.
struct Origin {
  int batch, row, column;
};

}  // namespace cutlass_backend::lean
