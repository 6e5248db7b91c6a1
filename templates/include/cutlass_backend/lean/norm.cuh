// An operand that has a norm is normalised in shared memory, between TMA and WGMMA. ir/product.py gives the meaning.
//
// It has few rows. So the consumers first measure all of them, while the ring fills with the other operand. TMA counts
// this operand's bytes on a barrier of their own. One of the producer's idle warps waits for that, scales the stage's
// rows in place, and then arrives on `full`. Each stage always has the same warp, which thus cannot be a lap early.
#pragma once

#include <cutlass_backend/lean/operand.cuh>
#include <cutlass_backend/lean/pipeline.cuh>

namespace cutlass_backend::lean {

// It lies in shared memory.
template <class G>
class Normaliser {
  using T = typename G::B;
  using Piece = Vector<uint32_t, 4>;
  using Position = typename Pipeline<G>::Position;
  static constexpr int kPieceTerms = sizeof(Piece) / sizeof(T), kPiecesInRow = G::kTileK / kPieceTerms;
  static constexpr int kTileRows = G::kNormalised == kA ? G::kOutputM : G::kOutputN;

  FullBarrier landed_[G::kStages];
  EmptyBarrier measured_;
  float factors_[kMaxNormRows];

 public:
  CB_DEVICE static bool has_stage(int warp, Position at) {
    return at.stage % IdleWarps<G>::kCount == IdleWarps<G>::rank(warp);
  }

  CB_DEVICE void init() {
    for (FullBarrier& barrier : landed_) barrier.init(1);
    measured_.init(G::kConsumerWarps);
  }

  // Once the stage is free: returns the barrier that the operand's `bytes` are to be counted on.
  CB_DEVICE uint64_t* expect(Position at, int bytes) {
    landed_[at.stage].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&landed_[at.stage]);
  }

  // By every consumer warp, before its first job.
  CB_DEVICE void measure(const Lines& operand, int rows, int k, int warp, int lane) {
    for (int row = warp; row < rows; row += G::kConsumerWarps) {
      const auto* pieces = reinterpret_cast<const uint4*>(static_cast<const T*>(operand.first) + row * operand.pitch);
      float sum = 0;
#pragma unroll 1
      for (int first = lane; first * kPieceTerms < k; first += 32 * kTogether) sum += squares(pieces, first, k);
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (lane == 0) factors_[row] = rsqrtf(sum / k + __uint_as_float(G::kEpsilonBits));
    }
    if (lane == 0) measured_.arrive();
  }

  CB_DEVICE void wait_until_measured() { measured_.wait(0); }

  // By a whole warp. The tile has the operand's `rows` from `first_row` on, and its terms from `k` on.
  CB_DEVICE void apply(Position at, char* stage, const Bound& weights, int first_row, int rows, int k, int lane) {
    const int piece = lane % kPiecesInRow, term = k + piece * kPieceTerms;
    const bool is_inside = term < weights.view.rows;
    Piece gains{};
    if (is_inside) gains = *reinterpret_cast<const Piece*>(static_cast<const T*>(weights.datum.pointer) + term);
    landed_[at.stage].wait(at.parity);

    Piece* const lines = reinterpret_cast<Piece*>(stage + (G::kNormalised == kA ? 0 : Stage<G>::kBAt));
    const int height = is_inside ? min(rows - first_row, kTileRows) : 0;
#pragma unroll 1
    for (int row = lane / kPiecesInRow; row < height; row += 32 / kPiecesInRow) {
      Piece& place = lines[(piece / 8 * kTileRows + row) * 8 + (piece ^ row) % 8];
      place = scaled(place, factors_[first_row + row], gains);
    }
    cute::tma_store_fence();  // WGMMA reads shared memory as TMA does
    __syncwarp();
  }

 private:
  static constexpr int kTogether = 16;  // loads of one lane, so that a row of 4096 takes one trip to L2

  CB_DEVICE static float squares(const uint4* pieces, int first, int k) {
    uint4 loaded[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      loaded[i] = (first + 32 * i) * kPieceTerms < k ? __ldcg(pieces + first + 32 * i) : uint4{};
    }
    float sums[2] = {};
#pragma unroll
    for (const uint4& piece : loaded) {
      const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (const uint32_t word : words) {
        float low, high;
        unpack<T>(word, low, high);
        sums[0] += low * low, sums[1] += high * high;
      }
    }
    return sums[0] + sums[1];
  }

  CB_DEVICE static Piece scaled(Piece values, float factor, const Piece& gains) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float low, high, low_gain, high_gain;
      unpack<T>(values.elements[i], low, high), unpack<T>(gains.elements[i], low_gain, high_gain);
      if constexpr (G::kAddsOne) low_gain += 1, high_gain += 1;
      values.elements[i] = pack<T>(low * factor * low_gain, high * factor * high_gain);
    }
    return values;
  }
};

}  // namespace cutlass_backend::lean
