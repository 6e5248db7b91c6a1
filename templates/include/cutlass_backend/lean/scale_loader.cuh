// Brings one operand's block scales into each stage. A whole warp of the producer runs it.
//
// cp.async takes any strides, but holds up the WGMMAs: on an H200 that cost an FP8 GEMM a tenth of its time. So scales
// for each row come by a bulk copy wherever they are contiguous, and the few for whole blocks pass through registers.
#pragma once

#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/lean/scales.cuh>

namespace cutlass_backend::lean {

// Terms past the operand's edge are zeros, and get the last scale. Rows past it are never stored, and may get none.
template <class Tile, int TileK>
class ScaleLoader {
  using Scales = typename Tile::Format;
  static constexpr bool kInRegisters = Scales::kScaled && Scales::kBlockRows > 1 && Tile::kHeight <= 3;

  uint32_t held_[kInRegisters ? Tile::kHeight : 1];  // lane i has those of the ith step after the last fetch
  int used_ = 32;

  // The warp has to keep up with the main loop, so an address takes one instruction: see the limit in ir/problem.py.
  CB_DEVICE static const uint32_t* address(const Bound& scales, int group, unsigned row, unsigned k) {
    const View& view = scales.view;
    const unsigned x = min(k / Scales::kBlockK, view.columns - 1u), y = min(row / Scales::kBlockRows, view.rows - 1u);
    const unsigned row_bytes = view.row.stride * 4, column_bytes = view.column.stride * 4;
    const char* const matrix = static_cast<const char*>(scales.datum.pointer) + group * view.batch.stride * 4;
    return reinterpret_cast<const uint32_t*>(matrix + uint64_t(x) * column_bytes + uint64_t(y) * row_bytes);
  }

 public:
  // A loader serves the steps of one job, in their order. `full` is the stage's barrier.
  CB_DEVICE void load(const Slot* part, uint32_t* words, FullBarrier& full, int lane, int group, int row, int k) {
    if constexpr (kInRegisters) {
      through_registers(part[Scales::kSlot].bound, words, lane, group, row, k);
    } else if constexpr (Scales::kScaled) {
#pragma unroll 1  // the producer has too few registers to keep an address for each copy
      for (int term = 0; term < TileK; term += Tile::kTermsEach) {
        copy(part[Scales::kSlot].bound, words + Tile::word(0, term), full, lane, group, row, k + term);
      }
    }
  }

 private:
  CB_DEVICE void through_registers(const Bound& scales, uint32_t* words, int lane, int group, int row, int k) {
    if (used_ == 32 || k == 0) {  // each part of a sum starts again from zero
      used_ = 0;
#pragma unroll
      for (int i = 0; i < Tile::kHeight; ++i) {
        held_[i] = __ldcg(address(scales, group, row + i * Tile::kRowsEach, k + lane * TileK));
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kHeight; ++i) {
      const uint32_t word = __shfl_sync(~0u, held_[i], used_);
      if (lane == 0) words[i] = word;
    }
    ++used_;
  }

  CB_DEVICE static void copy(const Bound& scales, uint32_t* words, FullBarrier& full, int lane, int group, int row,
                             int k) {
    const uint32_t* const first = address(scales, group, row, k);
    const int bytes = 4 * min(scales.view.rows - row, Tile::kHeight);
    const bool is_contiguous = Scales::kBlockRows == 1 && scales.view.row.stride == 1;
    if (is_contiguous && bytes > 0 && (reinterpret_cast<uint64_t>(first) | bytes) % 16 == 0) {
      if (lane == 0) {
        full.expect_transaction(bytes);
        cute::SM90_BULK_COPY_G2S::copy(first, reinterpret_cast<uint64_t*>(&full), words, bytes);
      }
      return;
    }
#pragma unroll
    for (int start = 0; start < Tile::kHeight; start += 32) {
      if (start + 32 <= Tile::kHeight || start + lane < Tile::kHeight) {
        const uint32_t* const from = address(scales, group, row + (start + lane) * Tile::kRowsEach, k);
        cute::SM80_CP_ASYNC_CACHEALWAYS<uint32_t>::copy(*from, words[start + lane]);
      }
    }
  }
};

}  // namespace cutlass_backend::lean
