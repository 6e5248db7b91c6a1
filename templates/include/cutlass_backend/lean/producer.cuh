// Fills the ring with operands. One thread does that by TMA, and its whole warpgroup helps with a gathered operand.
// Another warp loads any block scales, and the idle ones work on any norm.
#pragma once

#include <cutlass_backend/lean/gather.cuh>
#include <cutlass_backend/lean/norm.cuh>
#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/lean/row_scales.cuh>
#include <cutlass_backend/lean/scale_loader.cuh>
#include <cutlass_backend/lean/scheduler.cuh>

namespace cutlass_backend::lean {

template <class G>
struct Producer {
  using A = typename Stage<G>::A;
  using B = typename Stage<G>::B;

  const Scheduler<G>& scheduler;
  const Slot* const maps;
  Normaliser<G>& norm;

  // With few rows, each element of the weights is read by one cluster, once. They *stream*: nothing else in L2 should
  // make room for them, and memory should not stand idle between one such kernel and the next.
  const bool a_streams = scheduler.division.columns == 1 && scheduler.work.batch == 1;
  const bool b_streams = scheduler.division.rows == 1 && scheduler.work.batch == 1;

  // May run before the previous kernel has finished: whatever that still writes, L2 will see.
  CB_DEVICE void prefetch() const {
    const bool a = G::kTileN <= 64 && a_streams, b = G::kTileM <= 64 && b_streams;  // larger tiles wait on arithmetic
    if (!a && !b) return;
    Job job = scheduler.job(scheduler.first());
    job.steps = min(job.steps, unsigned(G::kStages));
    const Origin tile = scheduler.locate(job.tile);
    for_each_step(job, tile, [&](const Slot* part, int k) {
#pragma unroll
      for (int product = 0; product < G::kProductsM; ++product) {
        if (a) A::prefetch(part[G::kSlots * product + kA], scheduler.rank, tile.batch, tile.row, k);
      }
#pragma unroll
      for (int product = 0; product < G::kProductsN; ++product) {
        if (b) B::prefetch(part[G::kSlots * product + kB], scheduler.rank, tile.batch, tile.column, k);
      }
    });
  }

  // One thread calls it.
  CB_DEVICE void run(Pipeline<G>& pipeline, char* stages) const {
    auto at = Pipeline<G>::producer_start();
    for_each_job([&](const Job& job, Origin tile) {
      const Bytes bytes = bytes_by_tma(tile);
      for_each_step(job, tile, [&](const Slot* part, int k) {
        load_by_tma(pipeline, at, bytes, part, stages + at.stage * Stage<G>::kBytes, tile, k);
        at.next();
      });
    });
    if constexpr (G::kClusterSize > 1) pipeline.drain(at);
  }

  // The whole warpgroup calls it. Each step fetches the index for the one after it, which may be the next job's first.
  CB_DEVICE void run_gathering(Pipeline<G>& pipeline, char* stages, int warp) const {
    constexpr bool kSelectsRows = Gatherer<G>::kSelectsRows;
    Gatherer<G> gatherer(maps, warp, threadIdx.x % 32);
    auto at = Pipeline<G>::producer_start();
    unsigned index = scheduler.first();
    Job next;
    Origin next_tile{};
    const auto look_ahead = [&] {
      next = scheduler.job(index), index += scheduler.stride();
      if (!next.steps) return;
      next_tile = scheduler.locate(next.tile);
      if (kSelectsRows) gatherer.fetch(gathered_row(next_tile), gathered_rows(next_tile));
      if (!kSelectsRows) gatherer.fetch(first_k(next, next_tile), scheduler.terms(next_tile.batch));
    };
    for (look_ahead(); next.steps;) {
      const Job job = next;
      const Origin tile = next_tile;
      const Bytes bytes = bytes_by_tma(tile);
      int left = job.steps;
      if (kSelectsRows) gatherer.select();
      for_each_step(job, tile, [&](const Slot* part, int k) {
        if (!kSelectsRows) gatherer.select();
        if (--left == 0) look_ahead();
        if (left && !kSelectsRows) gatherer.fetch(k + G::kTileK, scheduler.terms(tile.batch));
        char* stage = stages + at.stage * Stage<G>::kBytes;
        if (warp == 0 && cute::elect_one_sync()) load_by_tma(pipeline, at, bytes, part, stage, tile, k);
        __syncwarp();
        pipeline.gather(at, [&] { gatherer.load(stage, tile.batch, kSelectsRows ? k : gathered_row(tile)); });
        at.next();
      });
    }
    cute::cp_async_wait<0>();
    if constexpr (G::kClusterSize > 1) pipeline.drain(at);
  }

  // A whole warp calls it.
  CB_DEVICE void run_scales(Pipeline<G>& pipeline, uint32_t* ring) const {
    using Scales = StageScales<G>;
    const int lane = threadIdx.x % 32;
    auto at = Pipeline<G>::producer_start();
    for_each_job([&](const Job& job, Origin tile) {
      const int group = G::kRaggedRows ? min(tile.batch, G::kGroups - 1) : 0;
      ScaleLoader<typename Scales::A, G::kTileK> of_a[G::kProductsM];
      ScaleLoader<typename Scales::B, G::kTileK> of_b[G::kProductsN];
      for_each_step(job, tile, [&](const Slot* part, int k) {
        uint32_t* const words = ring + at.stage * Scales::kWords;
        FullBarrier& full = pipeline.full[at.stage];
        pipeline.gather(at, [&] {
#pragma unroll
          for (int product = 0; product < G::kProductsM; ++product) {
            of_a[product].load(part + G::kSlots * product, words + Scales::a_at(product), full, lane, 0, tile.row, k);
          }
#pragma unroll
          for (int product = 0; product < G::kProductsN; ++product) {
            of_b[product].load(part + G::kSlots * product, words + Scales::b_at(product), full, lane, group,
                               tile.column, k);
          }
        });
        if (lane == 0) full.arrive();
        at.next();
      });
    });
    cute::cp_async_wait<0>();
  }

  // Each idle warp calls it.
  CB_DEVICE void run_row_scales(RowScales<G>& scales, int warp) const {
    typename RowScales<G>::Position at;
    for_each_job([&](const Job&, Origin tile) {
      scales.fill(at, maps[G::kNormSlot].bound, tile, scheduler.work.k, warp, threadIdx.x % 32);
      at.next();
    });
  }

  // Each idle warp calls it.
  CB_DEVICE void run_norm(Pipeline<G>& pipeline, char* stages, int warp) const {
    const int lane = threadIdx.x % 32, rows = norm_rows();
    typename Pipeline<G>::Position at;
    norm.wait_until_measured();
    for_each_job([&](const Job& job, Origin tile) {
      const int first_row = G::kNormalised == kA ? tile.row : tile.column;
      for_each_step(job, tile, [&](const Slot* part, int k) {
        if (norm.has_stage(warp, at)) {
          norm.apply(at, stages + at.stage * Stage<G>::kBytes, part[G::kNormSlot].bound, first_row, rows, k, lane);
          if (lane == 0) pipeline.full[at.stage].arrive();
        }
        at.next();
      });
    });
  }

  CB_DEVICE int norm_rows() const { return G::kNormalised == kA ? scheduler.work.m : scheduler.work.n; }

 private:
  struct Bytes {
    int a, b;
  };

  CB_DEVICE Bytes bytes_by_tma(Origin tile) const {
    return {G::kGathered == kA ? 0 : G::kProductsM * A::bytes(scheduler.height(tile.part)),
            G::kGathered == kB ? 0 : G::kProductsN * B::bytes(scheduler.width(tile.part))};
  }

  CB_DEVICE void load_by_tma(Pipeline<G>& pipeline, typename Pipeline<G>::Position at, Bytes bytes, const Slot* part,
                             char* stage, Origin tile, int k) const {
    const int rank = scheduler.rank, first_term = scheduler.terms(tile.batch).start;
    uint64_t* const full = pipeline.acquire(at, bytes.a * (G::kNormalised != kA) + bytes.b * (G::kNormalised != kB));
    uint64_t* const of_a = G::kNormalised == kA ? norm.expect(at, bytes.a) : full;
    uint64_t* const of_b = G::kNormalised == kB ? norm.expect(at, bytes.b) : full;
#pragma unroll
    for (int product = 0; product < G::kProductsM * (G::kGathered != kA); ++product) {
      A::load(part[G::kSlots * product + kA], of_a, stage + product * A::kBytes, hint(a_streams), rank, tile.batch,
              tile.row, k, first_term);
    }
#pragma unroll
    for (int product = 0; product < G::kProductsN * (G::kGathered != kB); ++product) {
      B::load(part[G::kSlots * product + kB], of_b, stage + Stage<G>::kBAt + product * B::kBytes, hint(b_streams), rank,
              tile.batch, tile.column, k, first_term);
    }
  }

  CB_DEVICE static int gathered_row(Origin tile) { return G::kGathered == kA ? tile.row : tile.column; }

  // The rows past the last offset are not read: they may hold NaN, which B's zeros would not cancel.
  CB_DEVICE Span gathered_rows(Origin tile) const {
    if (G::kGathered == kB) return {0, scheduler.work.n};
    return tile.batch < scheduler.work.batch ? scheduler.rows(tile) : Span{};
  }

  CB_DEVICE static CacheHint hint(bool streams) { return streams ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL; }

  template <class Visit>
  CB_DEVICE void for_each_job(Visit visit) const {
    for (unsigned index = scheduler.first();; index += scheduler.stride()) {
      const Job job = scheduler.job(index);
      if (!job.steps) break;
      visit(job, scheduler.locate(job.tile));
    }
  }

  // Steps that slide along K end where the group does, because a load can lose only its first lines: see Window.
  CB_DEVICE int first_k(const Job& job, Origin tile) const {
    const Span terms = scheduler.terms(tile.batch);
    if (G::kSlidesK) return terms.end - int(job.steps) * G::kTileK;
    return (terms.start / G::kTileK + job.first_step) * G::kTileK;
  }

  // Calls `visit(part, k)`, where `part` points to a part's slots. A sum's steps run through its parts in turn.
  // An adapter's steps come first. Its two slots then stand in place of the operands'.
  template <class Visit>
  CB_DEVICE void for_each_step(const Job& job, Origin tile, Visit visit) const {
    const int start = G::kRaggedK ? first_k(job, tile) : 0;
    int part = tile.part, step = job.first_step;
#pragma unroll 1
    for (int left = job.steps; left > 0; --left, ++step) {
      if constexpr (G::kForm == Form::kSummed) {
        for (int own; step >= (own = ceil_div(scheduler.work.extents[part], G::kTileK)); ++part) step -= own;
      }
      const bool is_adapter = G::kAdapts && step < G::kAdapterSteps;
      const int own_step = is_adapter ? step : step - G::kAdapterSteps;
      visit(maps + G::kSlots * part + (is_adapter ? G::kAdapterSlot : 0), start + own_step * G::kTileK);
    }
  }
};

}  // namespace cutlass_backend::lean
