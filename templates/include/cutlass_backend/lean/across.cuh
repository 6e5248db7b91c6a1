// Ports for the values that are read across columns: see heads.cuh.
//
// A tile holds whole heads, and a head whole chunks. A thread has the same two places in every eight columns. So a roll
// only picks other registers of the same thread, and every index below is a constant once the chunks are unrolled.
#pragma once

#include <cutlass_backend/heads.cuh>
#include <cutlass_backend/lean/chunk.cuh>

namespace cutlass_backend::lean {

// A port adds read(chunk, term), where `term(chunk)` computes its term for any chunk of the strip.
template <class G, class Across>
struct AcrossPort;

// What a port may do before its first read().
struct AcrossHooks {
  template <class Term>
  CB_DEVICE void prepare(const Term&) {}

  // In its own pass: for each chunk, and then for the strip.
  template <class Strip, class Term>
  CB_DEVICE void take(const Strip&, int, const Term&) {}
  template <class Exchange>
  CB_DEVICE void publish(const Exchange&, int) {}
  template <class Exchange>
  CB_DEVICE bool collect(const Exchange&, int) {
    return true;
  }
  CB_DEVICE void conclude() {}
};

// Combines the values of the four lanes that share a row.
template <Combine How>
CB_DEVICE void over_lanes(float (&rows)[2]) {
#pragma unroll
  for (float& value : rows) {
    value = Combiner<How>::combine(value, __shfl_xor_sync(~0u, value, 1));
    value = Combiner<How>::combine(value, __shfl_xor_sync(~0u, value, 2));
  }
}

template <class G, int Width, int Shift, unsigned TermNeeds>
struct AcrossPort<G, Roll<Width, Shift, TermNeeds>> : AcrossHooks {
  static_assert(Width == 2 || (G::kOutputN % Width == 0 && Width % G::kChunkN == 0 && Shift % G::kChunkN == 0));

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
struct AcrossPort<G, Within<Width, Start, Stop>> : AcrossHooks {
  static_assert(G::kOutputN % Width == 0);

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
struct AcrossPort<G, HeadReduction<Width, How, TermNeeds>> : AcrossHooks, Combiner<How> {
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
      if ((column + G::kChunkN) % Width == 0) over_lanes<How>(total);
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
};

template <class G, int Width, Combine How, unsigned TermNeeds, int Pass>
struct AcrossPort<G, RowReduction<Width, How, TermNeeds, Pass>> : AcrossHooks, Combiner<How> {
  float totals[G::kSlabs][2];

  template <class Term>
  CB_DEVICE void take(const Strip<G>& strip, int chunk, const Term& term) {
    static_assert(Width % G::kChunkN == 0);
    float (&total)[2] = totals[strip.slab_of(chunk)];
    if (strip.column_of(chunk) == 0) total[0] = total[1] = this->identity();
    const Fragment<G, float> values = term(chunk);
    float own[2] = {values[0], values[2]};
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      if (i != 0 && i != 2) own[i / 2 % 2] = this->combine(own[i / 2 % 2], values[i]);
    }
    if (Width % G::kOutputN == 0 || strip.locate(chunk).column < Width) {
      total[0] = this->combine(total[0], own[0]), total[1] = this->combine(total[1], own[1]);
    }
  }

  template <class Exchange>
  CB_DEVICE void publish(const Exchange& exchange, int reduction) {
    conclude();
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) exchange.publish(reduction, slab, totals[slab]);
  }

  template <class Exchange>
  CB_DEVICE bool collect(const Exchange& exchange, int reduction) {
    bool have_arrived = true;
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) {
      have_arrived &= exchange.template collect<Combiner<How>>(reduction, slab, totals[slab]);
    }
    return have_arrived;
  }

  CB_DEVICE void conclude() {
#pragma unroll
    for (int slab = 0; slab < G::kSlabs; ++slab) over_lanes<How>(totals[slab]);
  }

  template <class Term>
  CB_DEVICE Fragment<G, float> read(int chunk, const Term&) const {
    Fragment<G, float> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) values[i] = totals[Strip<G>::slab_of(chunk)][i / 2 % 2];
    return values;
  }
};

// Nothing else reads the accumulators, so these values take their place.
template <class G, unsigned TermNeeds>
struct AcrossPort<G, Kept<TermNeeds>> : AcrossHooks {
  template <class Term>
  CB_DEVICE void take(const Strip<G>&, int chunk, const Term& term) {
    const Fragment<G, float> values = term(chunk);
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) place(term.acc, chunk, i) = values[i];
  }

  template <class Term>
  CB_DEVICE Fragment<G, float> read(int chunk, const Term& term) const {
    Fragment<G, float> values;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) values[i] = place(term.acc, chunk, i);
    return values;
  }

 private:
  CB_DEVICE static float& place(typename G::Accumulators& acc, int chunk, int i) {
    return acc[Strip<G>::slab_of(chunk)][Strip<G>::column_of(chunk) / 2 + i];
  }
};

}  // namespace cutlass_backend::lean
