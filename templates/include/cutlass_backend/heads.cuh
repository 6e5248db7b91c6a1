// The values that a functor reads across columns. cutlass_backend/ir/heads.py gives their meaning.
//
// Functor::Across lists them. A kernel passes them after the inputs, and gets each one's *term* back after the outputs.
// So to find the value for one column, it applies the functor to other columns and keeps only that term.
#pragma once

#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend {

// A set of a functor's arguments, such as those that a term depends on. The others may be given any value.
struct Needs {
  static constexpr unsigned kAll = ~0u;
  CB_ANYWHERE static constexpr bool input(unsigned set, int index) { return set >> index & 1; }
  CB_ANYWHERE static constexpr bool across(unsigned set, int index) { return set >> (16 + index) & 1; }
};

// If a node has a `Pass`, a kernel takes its term in that pass over the tile: see cutlass_backend/codegen/across.py.
template <class T, int Width, unsigned TermNeeds, int Pass = -1>
struct AcrossNode {
  using Value = T;
  static constexpr int kWidth = Width, kPass = Pass, kRowWidth = 0;
  static constexpr unsigned kNeeds = TermNeeds;
};

template <int Width, int Shift, unsigned TermNeeds>
struct Roll : AcrossNode<float, Width, TermNeeds> {
  CB_DEVICE static constexpr int source(int column) { return column / Width * Width + (column + Shift) % Width; }
};

template <int Width, int Start, int Stop>
struct Within : AcrossNode<bool, Width, 0> {
  CB_DEVICE static constexpr bool holds(int column) { return column % Width >= Start && column % Width < Stop; }
};

template <int Width, Combine How, unsigned TermNeeds>
struct HeadReduction : AcrossNode<float, Width, TermNeeds>, Combiner<How> {};

template <int Width, Combine How, unsigned TermNeeds, int Pass>
struct RowReduction : AcrossNode<float, Width, TermNeeds, Pass>, Combiner<How> {
  static constexpr int kRowWidth = Width;
};

// The term itself, which later passes read without computing it again.
template <unsigned TermNeeds>
struct Kept : AcrossNode<float, 1, TermNeeds, 0> {};

}  // namespace cutlass_backend
