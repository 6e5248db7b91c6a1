// Ports for the values that are read across columns: see heads.cuh.
//
// A tile holds whole heads, and a head whole chunks. A thread has the same two places in every eight columns. So a roll
// only picks other registers of the same thread, and every index below is a constant once the chunks are unrolled.
#pragma once

#include <cutlass_backend/heads.cuh>
#include <cutlass_backend/lean/chunk.cuh>

namespace cutlass_backend::lean {

// `term(chunk)` computes the port's term for any chunk of the strip. prepare() comes before the first read().
template <class G, class Across>
struct AcrossPort;

template <class G, int Width, int Shift, unsigned TermNeeds>
struct AcrossPort<G, Roll<Width, Shift, TermNeeds>> {
  static_assert(Width == 2 || (G::kOutputN % Width == 0 && Width % G::kChunkN == 0 && Shift % G::kChunkN == 0));

  template <class Term>
  CB_DEVICE void prepare(const Term&) {}

  template <class Term>
  CB_DEVICE Fragment<G, float> read(int chunk, const Term& term) const {
    if constexpr (Width == 2) {
      const Fragment<G, float> own = term(chunk);
      Fragment<G, float> values;
#pragma unroll
      for (int i = 0; i < G::kChunkValues; ++i) values[i] = own[i ^ 1];
      return values;
    } else {
      const int column = Roll<Width, Shift, TermNeeds>::source(Strip<G>::column_of(chunk));
      return term(Strip<G>::chunk_at(Strip<G>::slab_of(chunk), column));
    }
  }
};

template <class G, int Width, int Start, int Stop>
struct AcrossPort<G, Within<Width, Start, Stop>> {
  static_assert(G::kOutputN % Width == 0);

  template <class Term>
  CB_DEVICE void prepare(const Term&) {}

  // All lanes have the same answers as lane 0.
  template <class Term>
  CB_DEVICE Fragment<G, bool> read(int chunk, const Term&) const {
    Fragment<G, bool> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      values[i] = Within<Width, Start, Stop>::holds(Strip<G>::column_of(chunk) + pair_column(i / 2, 0) + i % 2);
    }
    return values;
  }
};

template <class G, int Width, Combine How, unsigned TermNeeds>
struct AcrossPort<G, HeadReduction<Width, How, TermNeeds>> : Combiner<How> {
  static_assert(G::kOutputN % Width == 0 && Width % G::kChunkN == 0);
  float totals[G::kSlabs][G::kOutputN / Width][2];  // for each of a thread's two rows

  // Each thread combines its own values, from left to right. Then the four lanes that share a row combine theirs.
  template <class Term>
  CB_DEVICE void prepare(const Term& term) {
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      const int column = Strip<G>::column_of(chunk);
      float (&total)[2] = totals[Strip<G>::slab_of(chunk)][column / Width];
      if (column % Width == 0) total[0] = total[1] = this->identity();
      const Fragment<G, float> values = term(chunk);
#pragma unroll
      for (int i = 0; i < G::kChunkValues; ++i) total[i / 2 % 2] = this->combine(total[i / 2 % 2], values[i]);
      if ((column + G::kChunkN) % Width == 0) total[0] = over_lanes(total[0]), total[1] = over_lanes(total[1]);
    }
  }

  template <class Term>
  CB_DEVICE Fragment<G, float> read(int chunk, const Term&) const {
    Fragment<G, float> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      values[i] = totals[Strip<G>::slab_of(chunk)][Strip<G>::column_of(chunk) / Width][i / 2 % 2];
    }
    return values;
  }

 private:
  CB_DEVICE float over_lanes(float value) const {
    value = this->combine(value, __shfl_xor_sync(~0u, value, 1));
    return this->combine(value, __shfl_xor_sync(~0u, value, 2));
  }
};

}  // namespace cutlass_backend::lean
