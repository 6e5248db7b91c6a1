// One stage of A or B in shared memory: how TMA writes it, and how WGMMA reads it.
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>
#include <cutlass_backend/manifest.cuh>

namespace cutlass_backend::lean {

using CacheHint = cute::TMA::CacheHintSm90;

template <int Sharers>
CB_DEVICE void load_box(const Slot& map, uint64_t* barrier, CacheHint hint, char* to, int x, int y, int z) {
  if constexpr (Sharers > 1) {
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11, uint64_t(hint), to, x, y, z);
  } else {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier, uint64_t(hint), to, x, y, z);
  }
}

// Rows (along M or N) by TileK elements, in swizzled lines. K-major, a line is one row. Otherwise it is a panel's rows
// at one k, and the stage is several panels of TileK lines; only 16-bit elements can lie that way.
// When `Sharers` blocks need the same stage, each loads its share of the lines and multicasts it.
template <class T, int Rows, int TileK, bool KMajor, int Sharers, bool SlidesK>
struct Operand {
  using Element = T;
  static constexpr bool kKMajor = KMajor;
  static constexpr int kPanelRows = KMajor ? Rows : Rows % 64 ? 32 : 64;
  static constexpr int kLineBytes = (KMajor ? TileK : kPanelRows) * sizeof(T);
  static constexpr int kPanelBytes = kPanelRows * TileK * sizeof(T);
  static constexpr int kBytes = Rows * TileK * sizeof(T);
  static constexpr int kLinesEach = kPanelBytes / kLineBytes / Sharers;
  static_assert((KMajor || kHalf<T>) && Rows % kPanelRows == 0 && kLinesEach % 8 == 0 && !(KMajor && SlidesK));

  CB_ANYWHERE static constexpr Box box() {
    return KMajor ? Box{sizeof(T), kLinesEach, TileK, false, true, kSame<T, f32>}
                  : Box{sizeof(T), kPanelRows, kLinesEach, true, false, false, SlidesK ? Window::kFrom : Window::kNone};
  }

  // What arrives for one stage, from an operand of `rows` rows. TMA takes longer to fill a line with zeros than to load
  // it, so a box is trimmed to an operand that has few. The other lines keep what they held, and give rows or columns
  // of the product that are never stored.
  CB_DEVICE static int bytes(int rows) { return KMajor ? Sharers * min(kLinesEach, rows) * kLineBytes : kBytes; }

  // Calls `move(offset, inner, outer)` for each box of this block's share: where it goes, and where it comes from.
  template <class Move>
  CB_DEVICE static void for_each_box(int rank, int row, int k, Move move) {
    const int line = Sharers > 1 ? rank * kLinesEach : 0;
#pragma unroll
    for (int panel = 0; panel < Rows / kPanelRows; ++panel) {
      move(panel * kPanelBytes + line * kLineBytes, KMajor ? k : row + panel * kPanelRows, (KMajor ? row : k) + line);
    }
  }

  // If it slides along K, the terms before `first_term` belong to another group, and arrive as zeros.
  CB_DEVICE static void load(const Slot& map, uint64_t* barrier, char* stage, CacheHint hint, int rank, int batch,
                             int row, int k, int first_term) {
    for_each_box(rank, row, k, [&](int offset, int inner, int outer) {
      const int cut = min(max(first_term - outer, 0), kLinesEach);
      const int y = SlidesK ? -cut : outer, z = SlidesK ? outer + cut : batch;
      load_box<Sharers>(map, barrier, hint, stage + offset, inner, y, z);
    });
  }

  CB_DEVICE static void prefetch(const Slot& map, int rank, int batch, int row, int k) {
    for_each_box(rank, row, k,
                 [&](int, int inner, int outer) { cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, inner, outer, batch); });
  }

  // The WGMMA matrix descriptor of a stage. Its fields count 16-byte units.
  CB_DEVICE static uint64_t descriptor(const char* stage) {
    constexpr uint64_t kNextPanel = KMajor ? 1 : kPanelBytes / 16, kNextEightLines = 8 * kLineBytes / 16;
    constexpr uint64_t kSwizzle = kLineBytes == 128 ? 1 : 2;
    return (cute::cast_smem_ptr_to_uint(stage) & 0x3ffff) / 16 | kNextPanel << 16 | kNextEightLines << 32 |
           kSwizzle << 62;
  }

  // What to add to a descriptor to start at `row`, a multiple of 64, and `k`.
  CB_DEVICE static constexpr int advance(int row, int k) {
    return (row * TileK * sizeof(T) + k * (KMajor ? sizeof(T) : kLineBytes)) / 16;
  }
};

// An operand whose step is two swizzled lines deep. The second half of the terms follows the first.
template <class Half, int HalfK>
struct TwoDeep : Half {
  static constexpr int kBytes = 2 * Half::kBytes;

  CB_DEVICE static int bytes(int rows) { return 2 * Half::bytes(rows); }
  CB_DEVICE static void load(const Slot& map, uint64_t* barrier, char* stage, CacheHint hint, int rank, int batch,
                             int row, int k, int) {
    Half::load(map, barrier, stage, hint, rank, batch, row, k, 0);
    Half::load(map, barrier, stage + Half::kBytes, hint, rank, batch, row, k + HalfK, 0);
  }
  CB_DEVICE static constexpr int advance(int row, int k) {
    return k / HalfK * Half::kBytes / 16 + Half::advance(row, k % HalfK);
  }
};

// TMA sees rows of int4 weights as bytes, each of which has two terms.
template <class Bytes>
struct Int4Rows : Bytes {
  CB_DEVICE static void load(const Slot& map, uint64_t* barrier, char* stage, CacheHint hint, int rank, int, int row,
                             int k, int) {
    Bytes::load(map, barrier, stage, hint, rank, 0, row, k / 2, 0);
  }
  CB_DEVICE static void prefetch(const Slot& map, int rank, int, int row, int k) {
    Bytes::prefetch(map, rank, 0, row, k / 2);
  }
};

constexpr int kInt4TileBytes = 512;

// TMA sees tiles of int4 weights as a matrix of words, with a row for every eight of theirs and a column for each term.
template <int Rows, int Sharers>
struct Int4Tiles {
  static constexpr int kTilesEach = Rows / 8 / Sharers, kBytes = Rows / 8 * kInt4TileBytes;

  CB_ANYWHERE static constexpr Box box() { return {sizeof(i4), kTilesEach, kInt4TileBytes / sizeof(i4)}; }
  CB_DEVICE static int bytes(int) { return kBytes; }

  CB_DEVICE static void load(const Slot& map, uint64_t* barrier, char* stage, CacheHint hint, int rank, int, int row,
                             int k, int) {
    const int first = Sharers > 1 ? rank * kTilesEach : 0;
    load_box<Sharers>(map, barrier, hint, stage + first * kInt4TileBytes, k, row / 8 + first, 0);
  }
  CB_DEVICE static void prefetch(const Slot& map, int rank, int, int row, int k) {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, k, row / 8 + (Sharers > 1 ? rank * kTilesEach : 0), 0);
  }
};

// A stage holds A and then B. Of an operand that a gate's products do not share, it holds both.
template <class G>
struct Stage {
  static constexpr int kLineK = 128 / sizeof(typename G::B);
  using PlainA =
      Operand<typename G::A, G::kOutputM, G::kTileK / (1 + G::kInt4), G::kAKMajor, G::kClusterN, G::kSlidesK>;
  using PlainB = Operand<typename G::B, G::kOutputN, kLineK, G::kBKMajor, G::kClusterM, G::kSlidesK>;
  using A = Select<G::kInt4 + G::kInt4Tiles, PlainA, Int4Rows<PlainA>, Int4Tiles<G::kOutputM, G::kClusterN>>;
  using B = Select<G::kWidensA, PlainB, TwoDeep<PlainB, kLineK>>;
  static constexpr int kBAt = G::kProductsM * A::kBytes, kBytes = kBAt + G::kProductsN * B::kBytes;
};

}  // namespace cutlass_backend::lean
