// The ways in which an epilogue's inputs arrive and its outputs leave. Each is a *port*.
//
// Direct loads clamp their indices to the problem's edge: what they read past it is never stored.
#pragma once

#include <cutlass_backend/access.cuh>
#include <cutlass_backend/lean/chunk.cuh>
#include <cutlass_backend/philox.cuh>

namespace cutlass_backend::lean {

// What a port may do, in the order in which the epilogue asks. Input ports add read(), and output ports write().
template <class G>
struct Port {
  static constexpr int kBufferBytes = 0;  // of shared memory, for one chunk
  CB_ANYWHERE static constexpr Box box() { return {}; }

  // By all lanes: for an input before the main loop, and for an output after it.
  CB_DEVICE void begin(const Slot&, const Strip<G>&) {}
  // Near the end of the main loop, by all lanes.
  CB_DEVICE void prefetch(const Slot&, const Strip<G>&) const {}
  // By one lane: start moving a chunk into, or out of, its buffer.
  CB_DEVICE void request(const Slot&, const Strip<G>&, int, char*, uint64_t*, bool) const {}
  CB_DEVICE void store(const Slot&, const Strip<G>&, int, char*) const {}
};

// A full-size tensor that moves by TMA. An input's first chunks arrive behind the main loop. The rest are not
// prefetched to L2: those requests hold up the operands' loads, which cost 10% with two inputs and gained nothing
// with one (H200).
template <class G, class Access>
struct TmaPort : Port<G> {
  using T = typename Access::Element;
  using Buffer = Staging<G, T, Access::kEvery>;
  static constexpr int kBufferBytes = Buffer::kBytes;
  static_assert(Access::kPeriod % G::kChunkN == 0 && Access::kHeadColumns % G::kChunkN == 0);
  static_assert(Access::kHeadRows % kChunkM == 0 && Access::kRunRows % kChunkM == 0);
  CB_ANYWHERE static constexpr Box box() { return Buffer::box(); }

  // A line of L2 should stay if the next chunk, another head or a later pass reads it too.
  CB_DEVICE void request(const Slot& map, const Strip<G>& strip, int chunk, char* buffer, uint64_t* barrier,
                         bool is_last_read) const {
    using Hint = cute::TMA::CacheHintSm90;
    const bool stays = Buffer::kRowBytes < 128 || Access::kPeriod || !is_last_read;
    Origin at = strip.locate(chunk);
    if constexpr (Access::kRunRows > 0) {
      at.batch = unsigned(at.row) / Access::kRunRows, at.row = unsigned(at.row) % Access::kRunRows;
    }
    const Spot spot = Access::spot(at.row, at.column, strip.n);
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier, uint64_t(stays ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST), buffer,
                                 spot.column, spot.row, at.batch);
  }
  CB_DEVICE Fragment<G, T> read(const Slot&, const Strip<G>& strip, int, char* buffer) const {
    return Buffer::read(buffer, strip.lane);
  }
  CB_DEVICE void write(const Slot&, const Strip<G>& strip, int, char* buffer, const Fragment<G, T>& values) const {
    Buffer::write(buffer, strip.lane, values);
  }
  CB_DEVICE void store(const Slot& map, const Strip<G>& strip, int chunk, char* buffer) const {
    const Origin at = strip.locate(chunk);
    if (Access::kHeadRows && (at.row >= strip.m || at.column >= strip.n)) return;  // TMA cannot see these edges
    const Spot spot = Access::spot(at.row, at.column, strip.n);
    cute::SM90_TMA_STORE_3D::copy(&map, buffer, spot.column, spot.row, at.batch);
  }
};

// A column-major output beside a row-major one, such as the transposed copy that a backward pass reads.
template <class G, class Access>
struct TransposedPort : Port<G> {
  using T = typename Access::Element;
  using Buffer = ColumnStaging<G, T>;
  static constexpr int kBufferBytes = Buffer::kBytes;
  CB_ANYWHERE static constexpr Box box() { return Buffer::box(); }

  CB_DEVICE void write(const Slot&, const Strip<G>& strip, int, char* buffer, const Fragment<G, T>& values) const {
    Buffer::write(buffer, strip.lane, values);
  }
  CB_DEVICE void store(const Slot& map, const Strip<G>& strip, int chunk, char* buffer) const {
    const Origin at = strip.locate(chunk);
    cute::SM90_TMA_STORE_3D::copy(&map, buffer, at.row, at.column, at.batch);
  }
};

// An output whose group may end inside a chunk. The rows after that belong to another tile: see Window.
template <class G, class Access>
struct RaggedPort : TmaPort<G, Access> {
  CB_ANYWHERE static constexpr Box box() {
    Box result = TmaPort<G, Access>::box();
    result.window = Window::kUntil;
    return result;
  }
  CB_DEVICE void store(const Slot& map, const Strip<G>& strip, int chunk, char* buffer) const {
    const Origin at = strip.locate(chunk);
    const int rows = min(strip.m - at.row, kChunkM);
    const int column = Access::spot(at.row, at.column, strip.n).column;
    if (rows > 0) cute::SM90_TMA_STORE_3D::copy(&map, buffer, column, kChunkM - rows, at.row + rows);
  }
};

// An output whose rows go where an index says. A chunk passes through shared memory, so that each lane can store 16
// bytes of one row, beside its neighbours'.
template <class G, class Access>
struct ScatterPort : Port<G> {
  using T = typename Access::Element;
  using Buffer = Staging<G, T>;
  using Piece = cute::uint128_t;
  static constexpr int kBufferBytes = Buffer::kBytes, kPiecesInRow = Buffer::kRowBytes / sizeof(Piece);
  int targets[G::kSlabs];  // lane i holds row i's

  CB_DEVICE void begin(const Slot& slot, const Strip<G>& strip) {
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) {
      targets[slab] = strip.lane < kChunkM ? strip.template indexed_row<Access>(slot, slab, strip.lane) : kNowhere;
    }
  }
  CB_DEVICE void write(const Slot& slot, const Strip<G>& strip, int chunk, char* buffer,
                       const Fragment<G, T>& values) const {
    Buffer::write(buffer, strip.lane, values);
    __syncwarp();
    const int within = strip.lane % kPiecesInRow * (sizeof(Piece) / sizeof(T));
    const int column = strip.locate(chunk).column + within;
#pragma unroll
    for (int first = 0; first < kChunkM; first += 32 / kPiecesInRow) {
      const int row = first + strip.lane / kPiecesInRow, target = __shfl_sync(~0u, targets[strip.slab_of(chunk)], row);
      if (target != kNowhere && column < strip.n) {
        *reinterpret_cast<Piece*>(Access::address(slot.bound, 0, target, column)) =
            *reinterpret_cast<const Piece*>(Buffer::address(buffer, row, within));
      }
    }
  }
};

// An input whose rows an index selects, such as a bias for each token's expert. Each thread loads its own elements.
template <class G, class Access>
struct GatherPort : Port<G> {
  using T = typename Access::Element;
  int sources[G::kSlabs][2];

  CB_DEVICE void begin(const Slot& slot, const Strip<G>& strip) {
#pragma unroll
    for (int i = 0; i < 2 * G::kSlabs; ++i) {
      sources[i / 2][i % 2] = strip.template indexed_row<Access>(slot, i / 2, pair_row(i, strip.lane));
    }
  }
  CB_DEVICE Fragment<G, T> read(const Slot& slot, const Strip<G>& strip, int chunk, char*) const {
    Fragment<G, T> values;
#pragma unroll
    for (int pair = 0; pair < G::kChunkValues / 2; ++pair) {
      const int row = sources[strip.slab_of(chunk)][pair % 2];
      const int column = min(strip.locate(chunk).column + pair_column(pair, strip.lane), strip.n - 2);
      Vector<T, 2> both{};
      if (row != kNowhere) both = *reinterpret_cast<const Vector<T, 2>*>(Access::address(slot.bound, 0, row, column));
      values[2 * pair] = widen(both.elements[0]), values[2 * pair + 1] = widen(both.elements[1]);
    }
    return values;
  }
};

// One value for each column. The warp loads the tile's values before the main loop, spread over its lanes so that
// they take few registers, and shuffles them into place afterwards.
template <class G, class Access>
struct RowVectorPort : Port<G> {
  using T = typename Access::Element;
  using Pair = Select<kHalf<T>, float2, uint32_t>;
  static constexpr int kHeld = ceil_div(G::kOutputN, 64);
  Pair held[kHeld];

  CB_DEVICE void begin(const Slot& slot, const Strip<G>& strip) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int column = min(strip.origin.column + i * 64 + strip.lane * 2, strip.n - 2);
      held[i] = *reinterpret_cast<const Pair*>(Access::address(slot.bound, strip.origin.batch, 0, column));
    }
  }
  CB_DEVICE Fragment<G, T> read(const Slot&, const Strip<G>& strip, int chunk, char*) const {
    Fragment<G, T> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; i += 4) {
      const int column = strip.column_of(chunk) + 2 * i, holder = column % 64 / 2 + strip.lane % 4;
      const Pair& pair = held[column / 64];
      if constexpr (kHalf<T>) {
        unpack<T>(__shfl_sync(~0u, pair, holder), values[i], values[i + 1]);
      } else {
        values[i] = __shfl_sync(~0u, pair.x, holder), values[i + 1] = __shfl_sync(~0u, pair.y, holder);
      }
      values[i + 2] = values[i], values[i + 3] = values[i + 1];
    }
    return values;
  }
};

// One value for each row, or one for all. A thread loads those of its rows before the main loop.
template <class G, class Access>
struct ColumnVectorPort : Port<G> {
  using T = typename Access::Element;
  Wide<T> held[G::kSlabs][2];

  CB_DEVICE void begin(const Slot& slot, const Strip<G>& strip) {
#pragma unroll
    for (int i = 0; i < 2 * G::kSlabs; ++i) {
      const int row = min(strip.origin.row + i / 2 * kSlabM + pair_row(i, strip.lane), strip.m - 1);
      held[i / 2][i % 2] = Access::load(slot.bound, strip.origin.batch, row, 0);
    }
  }
  CB_DEVICE Fragment<G, T> read(const Slot&, const Strip<G>& strip, int chunk, char*) const {
    Fragment<G, T> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) values[i] = held[strip.slab_of(chunk)][i / 2 % 2];
    return values;
  }
};

// Dropout's mask. A thread draws one bit for each of its values before the main loop. That loop stays rolled: unrolled
// within the epilogue, Philox overflows the instruction cache.
template <class G, class Access>
struct MaskPort : Port<G> {
  using T = bool;
  static constexpr int kBytesInSlab = G::kOutputN / 16, kBytes = G::kSlabs * kBytesInSlab, kWords = ceil_div(kBytes, 4);
  uint32_t bits[kWords];

  // The bytes come from last to first, and each pushes the others up. A shuffle tells the compiler that all lanes have
  // one seed, so Philox's keys take no registers.
  CB_DEVICE void begin(const Slot& slot, const Strip<G>& strip) {
    const View& view = slot.bound.view;
    const i64 own = Access::seed(slot.bound);
    const i64 seed = __shfl_sync(~0u, unsigned(own), 0) | i64(__shfl_sync(~0u, int(own >> 32), 0)) << 32;
    const unsigned corner = Access::offset(view, strip.origin.batch, strip.origin.row + pair_row(0, strip.lane),
                                           strip.origin.column + pair_column(0, strip.lane));
#pragma unroll
    for (uint32_t& word : bits) word = 0;
#pragma unroll 1
    for (unsigned byte = kBytes; byte-- > 0;) {
      const unsigned first = corner + Access::offset(view, 0, byte / kBytesInSlab * kSlabM, byte % kBytesInSlab * 16);
#pragma unroll
      for (int word = kWords - 1; word > 0; --word) bits[word] = bits[word] << 8 | bits[word - 1] >> 24;
#pragma unroll
      for (int i = 7; i >= 0; --i) {
        const unsigned offset = first + Access::offset(view, 0, pair_row(i / 2, 0), pair_column(i / 2, 0) + i % 2);
        bits[0] = 2 * bits[0] + Access::draw(seed, offset);
      }
    }
  }

  CB_DEVICE Fragment<G, T> read(const Slot&, const Strip<G>& strip, int chunk, char*) const {
    const int first = (strip.slab_of(chunk) * G::kOutputN + strip.column_of(chunk)) / 2;
    Fragment<G, T> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) values[i] = bits[(first + i) / 32] & 1u << (first + i) % 32;
    return values;
  }
};

// Any other tensor: each thread loads or stores its own elements.
template <class G, class Access>
struct DirectPort : Port<G> {
  using T = typename Access::Element;
  static constexpr bool kPairs = Access::kColumn == Step::kUnit && Access::kAlign == Align::kWhole;

  CB_DEVICE void prefetch(const Slot& slot, const Strip<G>& strip) const {
    if constexpr (Access::kColumn == Step::kUnit) {
      const int row = min(strip.locate(strip.lane / kChunkM % G::kSlabs).row + strip.lane % kChunkM, strip.m - 1);
#pragma unroll
      for (int column = 0; column < G::kOutputN; column += 128 / sizeof(T)) {
        const T* line =
            Access::address(slot.bound, strip.origin.batch, row, min(strip.origin.column + column, strip.n - 1));
        asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
      }
    }
  }
  CB_DEVICE Fragment<G, T> read(const Slot& slot, const Strip<G>& strip, int chunk, char*) const {
    const Origin at = strip.locate(chunk);
    Fragment<G, T> values;
#pragma unroll
    for (int pair = 0; pair < G::kChunkValues / 2; ++pair) {
      const int row = min(at.row + pair_row(pair, strip.lane), strip.m - 1);
      const int column = at.column + pair_column(pair, strip.lane);
      if constexpr (kPairs) {
        const T* address = Access::address(slot.bound, at.batch, row, min(column, strip.n - 2));
        const Vector<T, 2> both = *reinterpret_cast<const Vector<T, 2>*>(address);
        values[2 * pair] = widen(both.elements[0]), values[2 * pair + 1] = widen(both.elements[1]);
      } else {
        values[2 * pair] = Access::load(slot.bound, at.batch, row, min(column, strip.n - 1));
        values[2 * pair + 1] = Access::load(slot.bound, at.batch, row, min(column + 1, strip.n - 1));
      }
    }
    return values;
  }
  CB_DEVICE void write(const Slot& slot, const Strip<G>& strip, int chunk, char*, const Fragment<G, T>& values) const {
    const Origin at = strip.locate(chunk);
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      const int row = at.row + pair_row(i / 2, strip.lane), column = at.column + pair_column(i / 2, strip.lane) + i % 2;
      if (row < strip.m && column < strip.n && is_kept(strip, chunk, i)) {
        const Spot spot = Access::spot(row, column, strip.n);
        *Access::address(slot.bound, at.batch, spot.row, spot.column) = narrow<T>(values[i]);
      }
    }
  }

 private:
  // Of a thinned output. Only the test of the lane is left for run time, and of the tile if a row has one element.
  CB_DEVICE static bool is_kept(const Strip<G>& strip, int chunk, int i) {
    static_assert(Access::kEvery <= 2 || Access::kEvery % 8 == 0);
    if (G::kOutputN % Access::kEvery && strip.origin.column) return false;
    const int in_first_lane = strip.column_of(chunk) + pair_column(i / 2, 0) + i % 2;
    return in_first_lane % Access::kEvery == 0 && (Access::kEvery <= 2 || strip.lane % 4 == 0);
  }
};

// An output of partial results. Each slab has rows of its own, and so a reducer of its own.
template <class G, class Access>
struct ReductionPort : Port<G> {
  using T = float;
  static_assert(Access::kOverRows || G::kOutputN % kGroupColumns == 0);
  Reducer<Access> reducers[G::kSlabs];

  CB_DEVICE void write(const Slot& slot, const Strip<G>& strip, int chunk, char*, const Fragment<G, T>& values) {
    const Origin at = strip.locate(chunk);
    const bool ends_group = (strip.column_of(chunk) + G::kChunkN) % kGroupColumns == 0;
    const Patch patch{at.batch, at.row, at.column, strip.m, strip.n, strip.lane};
    reducers[strip.slab_of(chunk)].take(slot.bound, patch, values, ends_group);
  }
};

template <class G, class Access, bool Tma>
using InputPort = Select<kIndexed<Access>                 ? 0
                         : Tma                            ? 1
                         : kRowVector<Access>             ? 2
                         : Access::kColumn == Step::kNone ? 3
                         : kIsDrawn<Access>               ? 4
                                                          : 5,
                         GatherPort<G, Access>, TmaPort<G, Access>, RowVectorPort<G, Access>,
                         ColumnVectorPort<G, Access>, MaskPort<G, Access>, DirectPort<G, Access>>;

template <class G, class Access, bool Tma>
using OutputPort = Select<kIndexed<Access>                 ? 0
                          : kReduces<Access>               ? 1
                          : !Tma                           ? 2
                          : Access::kColumn != Step::kUnit ? 3
                          : G::kRaggedRows                 ? 4
                                                           : 5,
                          ScatterPort<G, Access>, ReductionPort<G, Access>, DirectPort<G, Access>,
                          TransposedPort<G, Access>, RaggedPort<G, Access>, TmaPort<G, Access>>;

}  // namespace cutlass_backend::lean
