// Fills the ring with operands, by TMA. One thread runs it.
#pragma once

#include <cutlass_backend/lean/operand.cuh>
#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/lean/scheduler.cuh>

namespace cutlass_backend::lean {

template <class G>
struct Producer {
  using A = typename Stage<G>::A;
  using B = typename Stage<G>::B;

  const Scheduler<G>& scheduler;
  const Slot* const maps;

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
      if (a) A::prefetch(part[kA], scheduler.rank, tile.batch, tile.row, k);
#pragma unroll
      for (int product = 0; product < G::kProducts; ++product) {
        if (b) B::prefetch(part[kOperands * product + kB], scheduler.rank, tile.batch, tile.column, k);
      }
    });
  }

  CB_DEVICE void run(Pipeline<G>& pipeline, char* stages) const {
    auto at = Pipeline<G>::producer_start();
    for (unsigned index = scheduler.first();; index += scheduler.stride()) {
      const Job job = scheduler.job(index);
      if (!job.steps) break;
      const Origin tile = scheduler.locate(job.tile);
      const int bytes = A::bytes(scheduler.work.m) + G::kProducts * B::bytes(scheduler.width(tile.part));
      for_each_step(job, tile, [&](const Slot* part, int k) {
        uint64_t* barrier = pipeline.acquire(at, bytes);
        char* stage = stages + at.stage * Stage<G>::kBytes;
        A::load(part[kA], barrier, stage, hint(a_streams), scheduler.rank, tile.batch, tile.row, k);
#pragma unroll
        for (int product = 0; product < G::kProducts; ++product) {
          B::load(part[kOperands * product + kB], barrier, stage + A::kBytes + product * B::kBytes, hint(b_streams),
                  scheduler.rank, tile.batch, tile.column, k);
        }
        at.next();
      });
    }
    if constexpr (G::kClusterSize > 1) pipeline.drain(at);
  }

 private:
  CB_DEVICE static CacheHint hint(bool streams) { return streams ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL; }

  // Calls `visit(part, k)`, where `part` points to an A's map and its B's. A sum's steps run through its parts in turn.
  template <class Visit>
  CB_DEVICE void for_each_step(const Job& job, Origin tile, Visit visit) const {
    int part = tile.part, step = job.first_step;
#pragma unroll 1
    for (int left = job.steps; left > 0; --left, ++step) {
      if constexpr (G::kForm == Form::kSummed) {
        for (int own; step >= (own = ceil_div(scheduler.work.extents[part], G::kTileK)); ++part) step -= own;
      }
      visit(maps + kOperands * part, step * G::kTileK);
    }
  }
};

}  // namespace cutlass_backend::lean
