// A persistent, warp-specialised SM90 GEMM with a fused epilogue, on CUTLASS's arch layer alone.
#pragma once

#include <cutlass_backend/lean/epilogue.cuh>
#include <cutlass_backend/lean/mainloop.cuh>
#include <cutlass_backend/lean/partials.cuh>
#include <cutlass_backend/lean/producer.cuh>
#include <cutlass_backend/lean/slices.cuh>
#include <cutlass_backend/lean/transposer.cuh>

namespace cutlass_backend::lean {

template <class Config, class Functor>
class Kernel {
  using G = Geometry<Config>;
  using E = Select<G::kTransposesBack, G, TransposedBack<G>>;  // the tile as the epilogue sees it
  using Tail = Epilogue<E, Functor>;

  struct Barriers {
    Pipeline<G> pipeline;
    typename Tail::Barriers epilogue;
    EmptyBarrier counters_open;
  };

  // Shared memory: the operands' stages, the epilogue's buffers, the stages' scales, any transposer and sums of slices,
  // the barriers, and last the table of groups or what a norm needs.
  static constexpr int kRingBytes = G::kStages * Stage<G>::kBytes, kScalesAt = kRingBytes + Tail::kBytes;
  static constexpr int kTransposerAt = kScalesAt + G::kStages * StageScales<G>::kWords * sizeof(uint32_t);
  static constexpr int kSliceSumsAt = kTransposerAt + G::kTransposesBack * sizeof(Transposer<G>);
  static constexpr int kBarriersAt = kSliceSumsAt + (G::kSlices > 1) * sizeof(SliceSums<G>);
  static constexpr int kTableAt = kBarriersAt + sizeof(Barriers);
  static constexpr int kSharedBytes = kTableAt + G::kGrouped * sizeof(GroupTable<G>) +
                                      G::kNormalises * sizeof(Normaliser<G>) + G::kDefers * sizeof(RowScales<G>);
  static_assert(G::kResidentBlocks * (kSharedBytes + 1024) <= 228 * 1024);

  // The warpgroups share about 512 registers a lane. At 24 the producer spills a little, once for each tile.
  static constexpr bool kMovesRegisters = G::kConsumers > 1;
  static constexpr int kProducerRegisters = G::kConsumers == 3                           ? 32
                                            : G::kGathers || G::kNormalises              ? 56
                                            : sizeof(typename G::Accumulators) > 192 * 4 ? 24
                                                                                         : 40;
  static constexpr int kConsumerRegisters =
      G::kConsumers == 3 ? 160 : ((G::kResidentBlocks > 1 ? 240 : 504) - kProducerRegisters) / 16 * 8;

  static constexpr int kPartSlots = G::kSlots * G::kParts;
  CB_ANYWHERE static constexpr bool is_map(int slot) {
    const int own = slot % G::kSlots;
    return own < kOperands ? own != G::kGathered : G::kAdapts && own >= G::kAdapterSlot;
  }
  CB_ANYWHERE static constexpr bool is_b(int slot) {
    return slot % G::kSlots == kB || slot % G::kSlots == G::kAdapterSlot + kB;
  }

 public:
  using Arguments = Params<kPartSlots + Tail::kTensors>;

  CB_ANYWHERE static constexpr Manifest manifest() {
    Manifest result{G::kThreads,
                    kSharedBytes,
                    G::kClusterSize,
                    G::kResidentBlocks,
                    G::kTileM * G::kClusterM,
                    G::kTileN * G::kClusterN,
                    G::kTileK,
                    G::kSplitsK ? PartialSums<G>::kBytes : 0,
                    G::kForm,
                    !Tail::kRowWidth,  // it then follows the filling of its workspace, and no kernel
                    G::kRaggedRows,
                    G::kJoinsRows,
                    G::kAdapterSteps,
                    Tail::kRowWidth,
                    Tail::Rows::kBytes};
    for (int i = 0; i < kPartSlots; ++i) {
      if (is_map(i)) result.boxes[i] = is_b(i) ? Stage<G>::B::box() : Stage<G>::A::box();
    }
    Tail::describe(result.boxes + kPartSlots);
    return result;
  }

  CB_DEVICE static void run(const Arguments& arguments) {
    extern __shared__ __align__(1024) char shared[];
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared + kBarriersAt);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
    GroupTable<G>& groups = *reinterpret_cast<GroupTable<G>*>(shared + kTableAt);
    const Scheduler<G> scheduler = make_scheduler(arguments, groups);
    Normaliser<G>& norm = *reinterpret_cast<Normaliser<G>*>(shared + kTableAt);
    const Producer<G> producer{scheduler, arguments.slots, norm};

    if (cute::elect_one_sync()) {
      if (warp == 0) barriers.pipeline.init(), barriers.counters_open.init(1);
      if (warp == 1) prefetch_maps(arguments.slots);
      if (G::kNormalises && warp == 2) norm.init();
      if (G::kDefers && warp == 2) row_scales_in(shared).init();
      if (warp >= 4) barriers.epilogue.init(warp - 4);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    if constexpr (G::kClusterSize > 1) {
      cute::cluster_sync();
    } else {
      __syncthreads();
    }
    if (!G::kGrouped && !G::kGathers && warp == 0 && cute::elect_one_sync()) producer.prefetch();
    __syncwarp();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (G::kGrouped) {
      const int length = G::kRaggedRows ? arguments.work.m : arguments.work.k;
      if (warp == 0) groups.fill(arguments.slots[G::kOffsetsSlot].bound, length, threadIdx.x);
      __syncthreads();
    }

    if (warp < 4) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if constexpr (G::kGathers) {
        producer.run_gathering(barriers.pipeline, shared, warp);
      } else if (G::kScaled && warp == 2) {
        producer.run_scales(barriers.pipeline, scales_in(shared));
      } else if (warp == 0 && cute::elect_one_sync()) {
        producer.run(barriers.pipeline, shared);
      }
      if (G::kSplitsK && warp == 1) open_counters(arguments.workspace, scheduler, barriers.counters_open);
      if constexpr (G::kNormalises) {
        if (IdleWarps<G>::has(warp)) producer.run_norm(barriers.pipeline, shared, warp);
      } else if constexpr (G::kDefers) {
        if (IdleWarps<G>::has(warp)) producer.run_row_scales(row_scales_in(shared), warp);
      }
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      if constexpr (G::kNormalises) {
        norm.measure(arguments.operands[G::kNormalised], producer.norm_rows(), arguments.work.k, warp - 4,
                     threadIdx.x % 32);
      }
      consume(arguments, scheduler, barriers, shared, warp - 4);
    }
  }

 private:
  CB_DEVICE static uint32_t* scales_in(char* shared) { return reinterpret_cast<uint32_t*>(shared + kScalesAt); }
  CB_DEVICE static RowScales<G>& row_scales_in(char* shared) {
    return *reinterpret_cast<RowScales<G>*>(shared + kTableAt);
  }
  CB_DEVICE static decltype(auto) team_in(char* shared) {
    if constexpr (G::kTransposesBack) {
      return *reinterpret_cast<Transposer<G>*>(shared + kTransposerAt);
    } else {
      return LoneWarp{};
    }
  }

  CB_DEVICE static Scheduler<G> make_scheduler(const Arguments& arguments, const GroupTable<G>& groups) {
    const DenseScheduler<G> dense{arguments.work, arguments.division, static_cast<int>(blockIdx.x % G::kClusterSize)};
    if constexpr (G::kGrouped) {
      return {dense, groups};
    } else {
      return dense;
    }
  }

  CB_DEVICE static void prefetch_maps(const Slot* maps) {
#pragma unroll
    for (int i = 0; i < kPartSlots; ++i) {
      if (is_map(i)) asm volatile("prefetch.tensormap [%0];" ::"l"(maps + i));
    }
  }

  // An idle warp does this for all of the block's pieces, as two trips to memory would hold a consumer up.
  CB_DEVICE static void open_counters(void* workspace, const Scheduler<G>& scheduler, EmptyBarrier& done) {
    const int lane = threadIdx.x % 32;
    for (unsigned index = scheduler.division.whole + scheduler.first();; index += scheduler.stride()) {
      const Job job = scheduler.job(index);
      if (!job.steps) break;
      if (job.pieces > 1 && lane < PartialSums<G>::kTeams) PartialSums<G>(workspace, scheduler, job, lane, 0).open();
    }
    __syncwarp();
    if (lane == 0) done.arrive();
  }

  // A warp's share of a tile in the epilogue.
  CB_DEVICE static Strip<E> strip_of(Origin tile, const Scheduler<G>& scheduler, const Tail& epilogue, int warp,
                                     int first_row, int lane) {
    const int end = scheduler.rows(tile).end, width = scheduler.width(tile.part);
    const Slot* const inputs = epilogue.inputs(tile.part);
    if (G::kTransposesBack) {
      return {{tile.part, tile.batch, tile.column + warp * kChunkM, tile.row}, lane, width, end, inputs};
    }
    const int batch = G::kRaggedRows ? min(tile.batch, G::kGroups - 1) : tile.batch;
    return {{tile.part, batch, tile.row + first_row, tile.column}, lane, end, width, inputs};
  }

  CB_DEVICE static void consume(const Arguments& arguments, const Scheduler<G>& scheduler, Barriers& barriers,
                                char* shared, int warp) {
    const int group = warp / 4, lane = threadIdx.x % 32;
    const int first_row = warp % G::kTileWarps / 4 * G::kGroupM + warp % 4 * kChunkM;
    const unsigned stride = scheduler.stride();
    Mainloop<G> loop(barriers.pipeline, shared, scales_in(shared), first_row, lane);
    Tail epilogue(arguments.slots + kPartSlots, shared + kRingBytes, barriers.epilogue, warp);
    const bool has_strip = E::kEpilogueWarps == G::kConsumerWarps || warp < E::kEpilogueWarps;
    typename G::Accumulators acc;
    typename RowScales<G>::Position scales_at;

    unsigned index = scheduler.first();
    if (G::kPingPong && group == 1) loop.skip(scheduler.job(index).steps), scales_at.next(), index += stride;
    for (;; index += G::kPingPong ? 2 * stride : stride) {
      const Job job = scheduler.job(index);
      if (!job.steps) break;
      const int next_steps = scheduler.job(index + stride).steps;
      const bool is_piece = G::kSplitsK && job.pieces > 1;
      const Origin tile = scheduler.locate(job.tile);
      const Strip<E> strip = strip_of(tile, scheduler, epilogue, warp, first_row, lane);

      epilogue.begin(strip);
      if (has_strip && !is_piece) epilogue.request(strip);
      if (G::kPingPong && index != scheduler.first()) take_turn(group);
      loop.run(
          job.steps, scheduler.terms(tile.batch), acc,
          [&] {
            if (has_strip) epilogue.prefetch(strip);
          },
          [&] {
            if (G::kPingPong && next_steps) pass_turn(group);
          });
      if (G::kPingPong) loop.skip(next_steps);
      if constexpr (G::kSlices > 1) {
        reinterpret_cast<SliceSums<G>*>(shared + kSliceSumsAt)->add_up(acc, group);
        if (group > 0) continue;
      }
      if constexpr (G::kDefers) {
        row_scales_in(shared).apply(scales_at, acc, first_row, lane);
        scales_at.skip(G::kPingPong ? 2 : 1);
      }
      if (is_piece) {
        const PartialSums<G> partials(arguments.workspace, scheduler, job, warp % G::kTileWarps, lane);
        barriers.counters_open.wait(0);
        if (!partials.hand_in(acc, team_in(shared))) continue;
        if (has_strip) epilogue.request(strip);
        partials.add_up(acc);
      }
      if constexpr (G::kTransposesBack) {
        typename E::Accumulators transposed;
        team_in(shared).transpose(acc, transposed, warp, lane);
        if (has_strip) epilogue.run(strip, transposed, arguments.workspace);
      } else {
        epilogue.run(strip, acc, arguments.workspace);
      }
    }
    epilogue.finish();
  }
};

}  // namespace cutlass_backend::lean
