// How a product's rows or terms are routed: cut into groups by offsets, or gathered through an index. And
// how they are scaled, normalised or adapted. ir/product.py gives the meaning. The tensors for all of these are in the
// slots that follow a part's operands.
#pragma once

#include <cutlass_backend/abi.h>
#include <cutlass_backend/element.cuh>

namespace cutlass_backend {

// A call's batch runs over the groups. A tensor that all groups share has a batch stride of 0.
template <Ragged Axis, int Count, int OffsetsSlot>
struct Groups {
  static constexpr bool kGrouped = Axis != Ragged::kNone;
  static constexpr bool kRaggedRows = Axis == Ragged::kRows, kRaggedK = Axis == Ragged::kK;
  static constexpr int kGroups = Count, kOffsetsSlot = OffsetsSlot;
};
using NoGroups = Groups<Ragged::kNone, 0, 0>;

// The index selects an operand's contiguous lines: its rows if it is K-major, and otherwise its terms.
template <int Operand, class T, int IndexSlot>
struct Gather {
  static constexpr bool kGathers = Operand >= 0;
  static constexpr int kGathered = Operand, kIndexSlot = IndexSlot;
  using Index = T;
};
using NoGather = Gather<-1, int, 0>;

// The last three are for int4 weights: see Nibbles in ir/int4.py.
template <int BlockRows, int BlockK, int ScalesSlot, bool HighFirst = false, int Offset = 0, bool ZeroFirst = false>
struct Scales {
  static constexpr bool kScaled = ScalesSlot > 0;
  static constexpr int kBlockRows = BlockRows, kBlockK = BlockK, kSlot = ScalesSlot;
  static constexpr bool kHighFirst = HighFirst, kZeroFirst = ZeroFirst;
  static constexpr int kOffset = Offset;
};
using NoScales = Scales<1, 1, 0>;

// The slot has the norm's weights, or if it is deferred, the partial sums of squares.
template <int Operand, int NormSlot, unsigned EpsilonBits, bool AddsOne, bool IsDeferred = false>
struct Norm {
  static constexpr int kNormalised = IsDeferred ? -1 : Operand, kDeferred = IsDeferred ? Operand : -1;
  static constexpr bool kNormalises = kNormalised >= 0, kDefers = kDeferred >= 0, kAddsOne = AddsOne;
  static constexpr int kNormSlot = NormSlot;
  static constexpr unsigned kEpsilonBits = EpsilonBits;
};
using NoNorm = Norm<-1, 0, 0, false>;

template <class Groups, class Gather, class OfA = NoScales, class OfB = NoScales, class Norm = NoNorm, int Rank = 0>
struct Routing : Groups, Gather, Norm {
  using AScales = OfA;
  using BScales = OfB;
  static constexpr bool kScaled = OfA::kScaled || OfB::kScaled;
  // An adapter's own A and B have a part's last two slots.
  static constexpr bool kAdapts = Rank > 0;
  static constexpr int kRank = Rank;
  static constexpr int kAdapterSlot =
      kOperands + OfA::kScaled + OfB::kScaled + Groups::kGrouped + Gather::kGathers + Norm::kNormalises + Norm::kDefers;
  static constexpr int kSlots = kAdapterSlot + kAdapts * kOperands;  // of a part
};
using Dense = Routing<NoGroups, NoGather>;

// Some rows, or some terms.
struct Span {
  int start, end;
};

constexpr int kNowhere = -1;

template <class T>
CB_DEVICE T element_of(const Bound& vector, int position) {
  return static_cast<const T*>(vector.datum.pointer)[position * vector.view.row.stride];
}

// Which of `count` lines an index selects, or kNowhere if it is out of range. A negative one counts from the end.
template <class T>
CB_DEVICE int line_among(T line, int count) {
  return line < -count || line >= count ? kNowhere : line < 0 ? line + count : line;
}

}  // namespace cutlass_backend
