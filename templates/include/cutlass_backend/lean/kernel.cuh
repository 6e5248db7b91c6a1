// A persistent, warp-specialised SM90 GEMM with a fused epilogue, on CUTLASS's arch layer alone.
#pragma once

#include <cutlass_backend/lean/epilogue.cuh>
#include <cutlass_backend/lean/mainloop.cuh>
#include <cutlass_backend/lean/scheduler.cuh>
#include <cutlass_backend/math.cuh>

namespace cutlass_backend::lean {

template <class Config, class Functor>
class Kernel {
  using G = Geometry<Config>;
  using Loop = Mainloop<G>;
  using Tail = Epilogue<G, Functor>;

  struct Barriers {
    Pipeline<G> pipeline;
    typename Tail::Barriers epilogue;
  };

  // Shared memory: the operands' stages, the epilogue's buffers, the barriers.
  static constexpr int kSharedBytes = Loop::kBytes + Tail::kBytes + sizeof(Barriers);
  static_assert(kSharedBytes <= 227 * 1024);

  // The three warpgroups share 504 registers a lane. At 24 the producer spills a little, once for each tile.
  static constexpr int kProducerRegisters = sizeof(typename G::Accumulators) > 192 * sizeof(float) ? 24 : 40;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;

 public:
  using Arguments = Params<kOperands + Tail::kTensors>;

  CB_ANYWHERE static constexpr Manifest manifest() {
    Manifest result{kThreads,
                    kSharedBytes,
                    G::kClusterSize,
                    1,
                    G::kTileM * G::kClusterM,
                    G::kTileN * G::kClusterN,
                    kTileK,
                    0,
                    Form::kSingle,
                    true,
                    {Loop::A::box(), Loop::B::box()}};
    Tail::describe(result.boxes + kOperands);
    return result;
  }

  CB_DEVICE static void run(const Arguments& arguments) {
    extern __shared__ __align__(1024) char shared[];
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared + Loop::kBytes + Tail::kBytes);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that it is uniform

    if (cute::elect_one_sync()) {
      if (warp == 0) barriers.pipeline.init();
      if (warp == 1) prefetch_map(arguments.slots[0]), prefetch_map(arguments.slots[1]);
      if (warp >= 4) barriers.epilogue.init(warp - 4);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    if constexpr (G::kClusterSize > 1) {
      cute::cluster_sync();
    } else {
      __syncthreads();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Scheduler<G> scheduler{arguments.work, static_cast<int>(blockIdx.x % G::kClusterSize)};
    const Loop loop{barriers.pipeline, shared, ceil_div(arguments.work.k, kTileK)};
    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (warp == 0 && cute::elect_one_sync()) produce(arguments, scheduler, loop);
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      Tail epilogue(arguments.slots + kOperands, shared + Loop::kBytes, barriers.epilogue, warp - 4);
      consume(arguments.work, scheduler, loop, epilogue, warp - 4);
    }
  }

 private:
  CB_DEVICE static void prefetch_map(const Slot& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  CB_DEVICE static void produce(const Arguments& arguments, const Scheduler<G>& scheduler, const Loop& loop) {
    auto at = Pipeline<G>::producer_start();
    for (unsigned tile = scheduler.first(); tile < scheduler.count(); tile += scheduler.stride()) {
      loop.produce(at, arguments.slots[0], arguments.slots[1], scheduler.locate(tile), scheduler.rank);
    }
    if constexpr (G::kClusterSize > 1) loop.pipeline.drain(at);
  }

  CB_DEVICE static void consume(const Work& work, const Scheduler<G>& scheduler, const Loop& loop, Tail& epilogue,
                                int warp) {
    const int group = warp / 4, lane = threadIdx.x % 32;
    const int first_row = G::kPingPong ? 0 : group * G::kGroupM;
    const unsigned stride = scheduler.stride();
    typename Loop::Position at;
    typename G::Accumulators acc;

    unsigned tile = scheduler.first();
    if (G::kPingPong && group == 1) tile += stride, at.skip(loop.steps);
    for (; tile < scheduler.count(); tile += G::kPingPong ? 2 * stride : stride) {
      Strip<G> strip{scheduler.locate(tile), lane, work.m, work.n};
      strip.origin.row += first_row + warp % 4 * kChunkM;
      epilogue.begin(strip);
      if (G::kPingPong && tile != scheduler.first()) take_turn(group);
      loop.consume(
          at, acc, first_row, lane, [&] { epilogue.prefetch(strip); },
          [&] {
            if (G::kPingPong && tile + stride < scheduler.count()) pass_turn(group);
          });
      if (G::kPingPong) at.skip(loop.steps);
      epilogue.run(strip, acc);
    }
    epilogue.finish();
  }
};

}  // namespace cutlass_backend::lean
