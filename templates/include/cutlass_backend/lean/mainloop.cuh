// Loads operands by TMA and multiplies them by WGMMA.
#pragma once

#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/manifest.cuh>

namespace cutlass_backend::lean {

constexpr auto kKeepInCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// One stage of A or B: Rows (along M or N) by kTileK 16-bit elements, in 128-byte swizzled lines.
// K-major, a line is one row. Otherwise it is 64 rows at one k, and the stage is Rows / 64 panels of kTileK lines.
// When `Sharers` blocks need the same stage, each loads its share of the lines and multicasts it.
template <int Rows, bool KMajor, int Sharers>
struct Operand {
  static constexpr int kLineBytes = 128;
  static constexpr int kBytes = Rows * kLineBytes;
  static constexpr int kPanels = KMajor ? 1 : Rows / 64;
  static constexpr int kPanelBytes = kBytes / kPanels;
  static constexpr int kLinesEach = kPanelBytes / kLineBytes / Sharers;
  static_assert((KMajor || Rows % 64 == 0) && kLinesEach % 8 == 0);

  CB_ANYWHERE static constexpr Box box() {
    return KMajor ? Box{2, kLinesEach, kTileK, false} : Box{2, 64, kLinesEach, true};
  }

  CB_DEVICE static void load(const Slot& map, uint64_t* barrier, char* stage, int rank, int batch, int row, int k) {
    const int line = Sharers > 1 ? rank * kLinesEach : 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      char* to = stage + panel * kPanelBytes + line * kLineBytes;
      const int inner = KMajor ? k : row + panel * 64, outer = (KMajor ? row : k) + line;
      if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11, kKeepInCache, to, inner, outer, batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kKeepInCache, to, inner, outer, batch);
      }
    }
  }

  // The WGMMA matrix descriptor of a stage. Its fields count 16-byte units.
  CB_DEVICE static uint64_t descriptor(uint32_t address) {
    constexpr uint64_t kNextPanel = KMajor ? 1 : kPanelBytes / 16, kNextEightLines = 8 * kLineBytes / 16;
    constexpr uint64_t kSwizzle128 = 1;
    return (address & 0x3ffff) / 16 | kNextPanel << 16 | kNextEightLines << 32 | kSwizzle128 << 62;
  }

  // What to add to a descriptor to start at `row`, a multiple of 64, and `k`.
  CB_DEVICE static constexpr int advance(int row, int k) {
    return (row * kLineBytes + k * (KMajor ? 2 : kLineBytes)) / 16;
  }
};

template <class G>
struct Mainloop {
  using A = Operand<G::kTileM, G::kAKMajor, G::kClusterN>;
  using B = Operand<G::kTileN, G::kBKMajor, G::kClusterM>;
  using Position = typename Pipeline<G>::Position;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  static constexpr int kBytes = G::kStages * kStageBytes;

  // How many steps before the end the epilogue is told to prefetch: a few microseconds, which is longer than a
  // read from memory takes and shorter than a line lasts in L2.
  static constexpr int kPrefetchLead = 12;

  Pipeline<G>& pipeline;
  char* const stages;
  const int steps;

  // Run by one thread.
  CB_DEVICE void produce(Position& at, const Slot& a, const Slot& b, Origin tile, int rank) const {
    for (int step = 0; step < steps; ++step, at.next()) {
      uint64_t* barrier = pipeline.acquire(at, kStageBytes);
      char* stage = stages + at.stage * kStageBytes;
      A::load(a, barrier, stage, rank, tile.batch, tile.row, step * kTileK);
      B::load(b, barrier, stage + A::kBytes, rank, tile.batch, tile.column, step * kTileK);
    }
  }

  // Run by a warpgroup, for its rows from `first_row` of the tile. One step's WGMMAs stay in flight while the next
  // step's are issued, so the tensor cores never wait for us. `near_end` is called a little before the last step, and
  // `all_issued` as soon as the tensor cores may be given other work.
  template <class NearEnd, class AllIssued>
  CB_DEVICE void consume(Position& at, typename G::Accumulators& acc, int first_row, int lane, NearEnd near_end,
                         AllIssued all_issued) const {
    const uint32_t address = cute::cast_smem_ptr_to_uint(stages);
    const uint64_t a0 = A::descriptor(address) + A::advance(first_row, 0), b0 = B::descriptor(address + A::kBytes);
    const int prefetch_step = max(steps - kPrefetchLead, 0);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.next()) {
      const uint32_t stage = at.stage * (kStageBytes / 16);
      pipeline.wait(at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kTileK; k += 16) {
#pragma unroll
        for (int slab = 0; slab < G::kSlabs; ++slab) {
          multiply(a0 + stage + A::advance(slab * kSlabM, k), b0 + stage + B::advance(0, k), acc[slab],
                   step > 0 || k > 0, cute::make_index_sequence<G::kTileN / 2>{});
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      pipeline.release(previous, lane, step > 0);
      previous = at.stage;
      if (step == prefetch_step) near_end();
    }
    all_issued();
    cute::warpgroup_wait<0>();
    pipeline.release(previous, lane);
#pragma unroll
    for (auto& slab : acc) {
#pragma unroll
      for (float& value : slab) cute::warpgroup_fence_operand(value);
    }
  }

 private:
  template <size_t... I>
  CB_DEVICE static void multiply(uint64_t a, uint64_t b, float* acc, bool accumulate, cute::index_sequence<I...>) {
    using cute::SM90::GMMA::ScaleOut;
    G::Mma::fma(a, b, acc[I]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
  }
};

}  // namespace cutlass_backend::lean
