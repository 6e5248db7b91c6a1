// The block scales of one stage, as they lie in shared memory. scale_loader.cuh puts them there.
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::lean {

CB_ANYWHERE constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// Of an operand's tile. A word is an fp32, or for int4 a scale and a zero. It serves kRowsEach rows, which no tile
// has in two blocks, and kTermsEach terms.
template <class Scales, int Rows, int TileK>
struct ScaleTile {
  using Format = Scales;
  static constexpr int kRowsEach = gcd(Rows, Scales::kBlockRows), kTermsEach = gcd(TileK, Scales::kBlockK);
  static constexpr int kHeight = Rows / kRowsEach, kWords = Scales::kScaled ? kHeight * (TileK / kTermsEach) : 0;

  CB_DEVICE static constexpr int word(int row, int k) { return k / kTermsEach * kHeight + row / kRowsEach; }
};

// They have a ring of their own, which turns with that of the operands.
template <class G>
struct StageScales {
  using A = ScaleTile<typename G::AScales, G::kOutputM, G::kTileK>;
  using B = ScaleTile<typename G::BScales, G::kOutputN, G::kTileK>;
  static constexpr int kBAt = ceil_div(G::kProductsM * A::kWords, 4) * 4;  // a bulk copy needs whole 16 bytes
  static constexpr int kWords = kBAt + ceil_div(G::kProductsN * B::kWords, 4) * 4;

  CB_DEVICE static constexpr int a_at(int product) { return product * A::kWords; }
  CB_DEVICE static constexpr int b_at(int product) { return kBAt + product * B::kWords; }
};

// The product of both operands' scales for each of a thread's values in a slab. It is made while the slab's WGMMAs
// run. A scale for each column would need too many registers, so those are read later.
template <class G>
class Factors {
  using Scales = StageScales<G>;
  static constexpr int kColumnsEach = Scales::B::kRowsEach;
  static constexpr bool kByColumn = G::kScaled && kColumnsEach == 1;
  static constexpr int kBlocks = G::kScaled && !kByColumn ? G::kTileN / kColumnsEach : 1;

 public:
  static constexpr bool kInRegisters = !kByColumn;

  CB_DEVICE Factors(const uint32_t* words, int first_row, int lane)
      : of_b_(words + Scales::b_at(0) + (kByColumn ? pair_column(0, lane) : 0)) {
    if constexpr (G::kScaled) {
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& factor = factors_[i % 2][i / 2];
        factor = __uint_as_float(words[Scales::A::word(first_row + pair_row(i, lane), 0)]);
        if (!kByColumn) factor *= __uint_as_float(of_b_[i / 2]);
        cute::warpgroup_fence_operand(factor);
      }
      __syncwarp();
    }
  }

  CB_DEVICE float operator[](int i) const {
    const int row = i / 2 % 2, column = pair_column(i / 2, 0) + i % 2;
    if constexpr (!G::kScaled) return 1.f;
    return kByColumn ? factors_[row][0] * __uint_as_float(of_b_[column]) : factors_[row][column / kColumnsEach];
  }

 private:
  const uint32_t* const of_b_;  // the products' scales follow one another, as their columns do
  float factors_[2][kBlocks];
};

}  // namespace cutlass_backend::lean
