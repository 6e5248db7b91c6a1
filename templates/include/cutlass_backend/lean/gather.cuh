// Loads a stage of an operand whose lines are selected by an index. Hopper's TMA cannot do that, so the producer's 128
// threads copy 16 bytes each at a time, into the places where TMA would have put them.
#pragma once

#include <cutlass_backend/lean/operand.cuh>

namespace cutlass_backend::lean {

// Eight threads share a line, so one pass copies 16 lines of a panel, and a warp has four lines in each pass.
//
// A step lasts only some 500 cycles. So the index is read a step ahead, and each copy takes three instructions.
template <class G>
class Gatherer {
  using Operand = Select<G::kGathered == kB, typename Stage<G>::A, typename Stage<G>::B>;
  using T = typename Operand::Element;
  using Index = typename G::Index;
  using Piece = cute::uint128_t;

  static constexpr int kPasses = Operand::kLinesEach / 16, kPanels = Operand::kBytes / Operand::kPanelBytes;
  static constexpr int kPieceElements = sizeof(Piece) / sizeof(T), kFetches = ceil_div(4 * kPasses, 32);
  static constexpr Index kOutOfRange = 0x7fffffff;
  static_assert(Operand::kLineBytes == 128 && Operand::kLinesEach * 128 == Operand::kPanelBytes);

 public:
  static constexpr bool kSelectsRows = Operand::kKMajor;

  CB_DEVICE Gatherer(const Slot* slots, int warp, int lane)
      : data_(slots[G::kGathered].bound), index_(slots[G::kIndexSlot].bound), warp_(warp), lane_(lane) {}

  // Starts to read the index for a stage whose lines start at position `first`. Those outside `valid` will be zeros.
  // Each lane reads for one of the warp's lines.
  CB_DEVICE void fetch(int first, Span valid) {
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const int pass = 8 * i + lane_ / 4, position = first + 16 * pass + 4 * warp_ + lane_ % 4;
      const bool exists = pass < kPasses && valid.start <= position && position < valid.end;
      fetched_[i] = exists ? element_of<Index>(index_, position) : kOutOfRange;
    }
  }

  // Hands each of the fetched lines to the threads that copy it.
  CB_DEVICE void select() {
    const int count = kSelectsRows ? data_.view.rows : data_.view.columns;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = __shfl_sync(~0u, line_among(fetched_[pass / 8], count), pass % 8 * 4 + lane_ / 8);
    }
  }

  // Starts to copy the selected lines, from their element `first` on. A copy that fills with zeros reads nothing, so
  // its address may be anything.
  CB_DEVICE void load(char* stage, int batch, int first) const {
    const View& view = data_.view;
    const int length = kSelectsRows ? view.columns : view.rows, line = 4 * warp_ + lane_ / 8, piece = lane_ % 8;
    const unsigned pitch = (kSelectsRows ? view.row : view.column).stride * sizeof(T);  // see ir/problem.py
    const T* const matrix = static_cast<const T*>(data_.datum.pointer) + batch * view.batch.stride;
    char* const mine = stage + (G::kGathered == kB ? Stage<G>::kBAt : 0) + line * 128 + (piece ^ line % 8) * 16;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int element = first + panel * Operand::kPanelRows + piece * kPieceElements;
      const char* const column = reinterpret_cast<const char*>(matrix + element);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Piece>::copy(
            *reinterpret_cast<const Piece*>(column + uint64_t(unsigned(sources_[pass])) * pitch),
            *reinterpret_cast<Piece*>(mine + panel * Operand::kPanelBytes + pass * 16 * 128),
            sources_[pass] != kNowhere && element < length);
      }
    }
  }

 private:
  const Bound &data_, &index_;
  const int warp_, lane_;
  Index fetched_[kFetches];
  int sources_[kPasses];
};

}  // namespace cutlass_backend::lean
