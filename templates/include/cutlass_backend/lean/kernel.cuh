// A persistent, warp-specialised SM90 GEMM with a fused epilogue, on CUTLASS's arch layer alone.
#pragma once

#include <cutlass_backend/lean/epilogue.cuh>
#include <cutlass_backend/lean/mainloop.cuh>
#include <cutlass_backend/lean/partials.cuh>
#include <cutlass_backend/lean/producer.cuh>

namespace cutlass_backend::lean {

template <class Config, class Functor>
class Kernel {
  using G = Geometry<Config>;
  using Tail = Epilogue<G, Functor>;

  struct Barriers {
    Pipeline<G> pipeline;
    typename Tail::Barriers epilogue;
    EmptyBarrier counters_open;
  };

  // Shared memory: the operands' stages, the epilogue's buffers, the stages' scales, the barriers, and last the
  // table of groups or the normaliser.
  static constexpr int kRingBytes = G::kStages * Stage<G>::kBytes, kScalesAt = kRingBytes + Tail::kBytes;
  static constexpr int kBarriersAt = kScalesAt + G::kStages * StageScales<G>::kWords * sizeof(uint32_t);
  static constexpr int kGroupsAt = kBarriersAt + sizeof(Barriers);
  static constexpr int kSharedBytes =
      kGroupsAt + G::kGrouped * sizeof(GroupTable<G>) + G::kNormalises * sizeof(Normaliser<G>);
  static_assert(G::kResidentBlocks * (kSharedBytes + 1024) <= 228 * 1024);

  // The warpgroups share about 512 registers a lane. At 24 the producer spills a little, once for each tile.
  static constexpr bool kMovesRegisters = G::kConsumers > 1;
  static constexpr int kProducerRegisters = G::kConsumers == 3                           ? 32
                                            : G::kGathers || G::kNormalises              ? 56
                                            : sizeof(typename G::Accumulators) > 192 * 4 ? 24
                                                                                         : 40;
  static constexpr int kConsumerRegisters = G::kConsumers == 3 ? 160 : (504 - kProducerRegisters) / 2;

  static constexpr int kPartSlots = G::kSlots * G::kParts;
  CB_ANYWHERE static constexpr bool is_map(int slot) {
    return slot % G::kSlots < kOperands && slot % G::kSlots != G::kGathered;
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
                    true,
                    G::kRaggedRows,
                    G::kJoinsRows};
    for (int i = 0; i < kPartSlots; ++i) {
      if (is_map(i)) result.boxes[i] = i % G::kSlots == kB ? Stage<G>::B::box() : Stage<G>::A::box();
    }
    Tail::describe(result.boxes + kPartSlots);
    return result;
  }

  CB_DEVICE static void run(const Arguments& arguments) {
    extern __shared__ __align__(1024) char shared[];
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared + kBarriersAt);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform
    GroupTable<G>& groups = *reinterpret_cast<GroupTable<G>*>(shared + kGroupsAt);
    const Scheduler<G> scheduler = make_scheduler(arguments, groups);
    Normaliser<G>& norm = *reinterpret_cast<Normaliser<G>*>(shared + kGroupsAt);
    const Producer<G> producer{scheduler, arguments.slots, norm};

    if (cute::elect_one_sync()) {
      if (warp == 0) barriers.pipeline.init(), barriers.counters_open.init(1);
      if (warp == 1) prefetch_maps(arguments.slots);
      if (G::kNormalises && warp == 2) norm.init();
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
        if (norm.has_warp(warp)) producer.run_norm(barriers.pipeline, shared, warp);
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
      if (job.pieces > 1 && lane < G::kTileWarps) PartialSums<G>(workspace, scheduler, job, lane, 0).open();
    }
    __syncwarp();
    if (lane == 0) done.arrive();
  }

  CB_DEVICE static void consume(const Arguments& arguments, const Scheduler<G>& scheduler, Barriers& barriers,
                                char* shared, int warp) {
    const int group = warp / 4, lane = threadIdx.x % 32;
    const int first_row = (G::kPingPong ? 0 : group * G::kGroupM) + warp % 4 * kChunkM;
    const unsigned stride = scheduler.stride();
    Mainloop<G> loop(barriers.pipeline, shared, scales_in(shared), first_row, lane);
    Tail epilogue(arguments.slots + kPartSlots, shared + kRingBytes, barriers.epilogue, warp);
    typename G::Accumulators acc;

    unsigned index = scheduler.first();
    if (G::kPingPong && group == 1) loop.skip(scheduler.job(index).steps), index += stride;
    for (;; index += G::kPingPong ? 2 * stride : stride) {
      const Job job = scheduler.job(index);
      if (!job.steps) break;
      const int next_steps = scheduler.job(index + stride).steps;
      const bool is_piece = G::kSplitsK && job.pieces > 1;
      Origin origin = scheduler.locate(job.tile);
      const int end = scheduler.rows(origin).end;
      const Span terms = scheduler.terms(origin.batch);
      origin.row += first_row;
      if constexpr (G::kRaggedRows) origin.batch = min(origin.batch, G::kGroups - 1);
      const Strip<G> strip{origin, lane, end, scheduler.width(origin.part), epilogue.inputs(origin.part)};

      epilogue.begin(strip);
      if (!is_piece) epilogue.request(strip);
      if (G::kPingPong && index != scheduler.first()) take_turn(group);
      loop.run(
          job.steps, terms, acc, [&] { epilogue.prefetch(strip); },
          [&] {
            if (G::kPingPong && next_steps) pass_turn(group);
          });
      if (G::kPingPong) loop.skip(next_steps);
      if (is_piece) {
        const PartialSums<G> partials(arguments.workspace, scheduler, job, warp % G::kTileWarps, lane);
        barriers.counters_open.wait(0);
        if (!partials.hand_in(acc)) continue;
        epilogue.request(strip);
        partials.add_up(acc);
      }
      epilogue.run(strip, acc);
    }
    epilogue.finish();
  }
};

}  // namespace cutlass_backend::lean
