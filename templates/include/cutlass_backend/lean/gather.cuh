// Loads a stage of an operand whose lines are selected by an index. Hopper's TMA cannot do that, so the producer's 128
// threads copy 16 bytes each at a time, into the places where TMA would have put them.
#pragma once

#include <cutlass_backend/lean/operand.cuh>

namespace cutlass_backend::lean {

// Eight threads share a line, so one pass copies 16 lines of a panel.
template <class G>
class Gatherer {
  using Operand = Select<G::kGathered == kB, typename Stage<G>::A, typename Stage<G>::B>;
  using T = typename Operand::Element;
  using Piece = cute::uint128_t;

  static constexpr int kPasses = Operand::kLinesEach / 16, kPanels = Operand::kBytes / Operand::kPanelBytes;
  static constexpr int kPieceElements = sizeof(Piece) / sizeof(T);
  static_assert(Operand::kLineBytes == 128 && Operand::kLinesEach * 128 == Operand::kPanelBytes);

 public:
  static constexpr bool kSelectsRows = Operand::kKMajor;

  CB_DEVICE Gatherer(const Slot* slots, int thread)
      : data_(slots[G::kGathered].bound), index_(slots[G::kIndexSlot].bound), line_(thread / 8), piece_(thread % 8) {}

  // Looks up the lines for a stage that starts at position `first` of the index. Those outside `valid` will be zeros.
  CB_DEVICE void select(int first, Span valid) {
    const int count = kSelectsRows ? data_.view.rows : data_.view.columns;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int position = first + 16 * pass + line_;
      const bool exists = valid.start <= position && position < valid.end;
      sources_[pass] = exists ? look_up<typename G::Index>(index_, position, count) : kNowhere;
    }
  }

  // Starts to copy the selected lines, from their element `first` on.
  CB_DEVICE void load(char* stage, int batch, int first) const {
    const View& view = data_.view;
    const int length = kSelectsRows ? view.columns : view.rows;
    const i64 pitch = (kSelectsRows ? view.row : view.column).stride;
    const T* const origin = static_cast<const T*>(data_.datum.pointer);
    char* const mine = stage + (G::kGathered == kB ? Stage<G>::A::kBytes : 0) + line_ * 128 + (piece_ ^ line_ % 8) * 16;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int element = first + panel * Operand::kPanelRows + piece_ * kPieceElements;
      const T* const column = origin + batch * view.batch.stride + element;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool exists = sources_[pass] != kNowhere && element < length;
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Piece>::copy(
            *reinterpret_cast<const Piece*>(exists ? column + sources_[pass] * pitch : origin),
            *reinterpret_cast<Piece*>(mine + panel * Operand::kPanelBytes + pass * 16 * 128), exists);
      }
    }
  }

 private:
  const Bound &data_, &index_;
  const int line_, piece_;
  int sources_[kPasses];
};

}  // namespace cutlass_backend::lean
