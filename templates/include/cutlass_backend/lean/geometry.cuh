// Sizes that follow from a kernel's configuration.
//
// A block has one producer warpgroup and up to three consumer warpgroups. Under ping-pong there are two, and each has a
// tile to itself; under the cooperative schedule they share one tile's rows. Under sliced-K they share its steps
// instead: see slices.cuh. A co-resident block shares its SM with another block, which may be the next kernel's. A
// consumer's rows are one or two *slabs* of 64, the height of a WGMMA, of which each warp owns 16. The epilogue works
// in *chunks*: one warp's 16 rows by kChunkN columns.
//
// A gated tile is one WGMMA wide, with the first product in its left half and the second in its right. So a thread
// holds both values that it needs, and the output's tile is half as wide.
//
// Only A can be widened, so narrow weights are A, and their gates and siblings *join rows* in place of columns. Such a
// gated tile has the second product in its lower half, and a consumer has the same slabs of both halves.
#pragma once

#include <cutlass_backend/routing.cuh>

namespace cutlass_backend::lean {

constexpr int kSlabM = 64;
constexpr int kChunkM = 16;

template <class Config>
struct Geometry : Config, Config::Route {
  static constexpr int kThreads = 128 * (1 + Config::kConsumers);
  static constexpr int kConsumerWarps = 4 * Config::kConsumers;
  static constexpr int kTileWarps = Config::kPingPong || Config::kSlices > 1 ? 4 : kConsumerWarps;  // that cover a tile
  static constexpr int kEpilogueWarps = Config::kSlices > 1 ? kTileWarps : kConsumerWarps;
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;

  // A step is as deep as the widest swizzle. For narrow weights that is a line of bytes, or a tile of int4.
  static constexpr bool kInt4Tiles = kSame<typename Config::A, i4>, kInt4 = kInt4Tiles || kSame<typename Config::A, u4>;
  static constexpr bool kWidensA = kInt4 || sizeof(typename Config::A) < sizeof(typename Config::B);
  static constexpr int kTileK = kWidensA ? 128 : 128 / sizeof(typename Config::B);
  static constexpr int kAdapterSteps = ceil_div(Config::Route::kRank, kTileK);

  // With ragged K, TMA can start at any term of an operand that is not K-major. The steps of one that is keep to
  // multiples of kTileK, as its block scales do, and the consumers clear the terms that belong to other groups.
  static constexpr bool kSlidesK = Config::Route::kRaggedK && !Config::kAKMajor;
  static constexpr bool kClearsTerms = Config::Route::kRaggedK && Config::kAKMajor;

  // The products that the epilogue reads lie above one another, or side by side.
  static constexpr int kProducts = Config::kForm == Form::kGated ? 2 : 1;
  static constexpr int kProductsM = Config::kJoinsRows ? kProducts : 1, kProductsN = kProducts / kProductsM;
  static constexpr int kOutputM = Config::kTileM / kProductsM, kOutputN = Config::kTileN / kProductsN;

  static constexpr int kGroupM = kOutputM / (kTileWarps / 4);
  static constexpr int kSlabs = kGroupM / kSlabM,
                       kAllSlabs = kProductsM * kSlabs;  // of the output, and of all products
  static constexpr int kChunks = kSlabs * kOutputN / Config::kChunkN;
  static constexpr int kChunkValues = Config::kChunkN / 2;  // for each thread

  using Register = Select<kSame<typename Config::B, i8>, float, unsigned>;
  using Slab = Register[Config::kTileN / 2];
  using Accumulators = Slab[kAllSlabs];

  static_assert(kClusterSize <= 2 && kGroupM % kSlabM == 0);
  static_assert(Config::kStages % Config::kSlices == 0 && (kWidensA || Config::kSlices == 1));
  static_assert((kWidensA || !Config::kJoinsRows) && (Config::kPromotes || !kClearsTerms));
};

// The producer's warps that have no loads to make: warp 0 drives TMA, and warp 2 loads any block scales.
template <class G>
struct IdleWarps {
  static constexpr int kCount = 3 - G::kScaled;
  CB_DEVICE static bool has(int warp) { return warp > 0 && !(G::kScaled && warp == 2); }
  CB_DEVICE static int rank(int warp) { return warp % 3; }
};

// The first element of a piece of the output. Of siblings, `part` says whose output.
struct Origin {
  int part, batch, row, column;
};

}  // namespace cutlass_backend::lean
