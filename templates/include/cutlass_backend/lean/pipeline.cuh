// The synchronisation protocol of a lean kernel.
//
// 1. Operands travel through a ring of stages in shared memory. Each stage has two mbarriers:
//      full   completes when TMA has written all of the stage's bytes. The producer arms it; consumers wait on it.
//      empty  completes when every consumer warp that read the stage has released it, in every block of the cluster,
//             because a multicast load writes into the other block's stage too. The producer waits on it.
//    A waiter knows only a barrier's parity, so it keeps a Cursor: the stage, and the parity of the current lap.
//    The producer starts one lap behind, which makes all stages look empty.
//    If an operand is gathered, all of the producer's threads wait on `empty` and copy their share of it. Each then
//    has its copies arrive on `full` once they have landed. As in CUTLASS's cp.async main loop for SM90, WGMMA
//    then reads them with no proxy fence. One warp brings any block scales in the same way, and its first lane
//    arrives once more, for what it has stored or asked for itself. An operand with a norm takes a further step before
//    it counts: see norm.cuh.
//
// 2. Under ping-pong the consumers take the ring's tiles alternately, each skipping the other's stages. They pass a
//    turn through two named barriers. That keeps one on the tensor cores while the other runs its epilogue, and it
//    stops a consumer from waiting on a stage a whole lap early, which parity could not tell from being on time.
//    Under sliced-K each stage always has the same consumer, which thus cannot be a lap early either.
//
// 3. A block must outlive the remote arrivals on its barriers, so its producer waits for the ring to drain.
//
// 4. In the epilogue every warp is on its own, with its own staging buffers and barriers. Lanes read an input chunk
//    after its mbarrier completes. Once they have written an output chunk they fence and meet; one lane then starts
//    the store, and refills the input buffer that all have finished with. Before an output buffer is written again,
//    that lane waits until the store has read it.
//
// 5. Blocks that share a tile under split-K never wait for one another: see partials.cuh. Only those that reduce
//    whole rows together do: see exchange.cuh.
#pragma once

#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>

namespace cutlass_backend::lean {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;

template <int Stages>
struct Cursor {
  int stage = 0, parity = 0;

  template <int Steps = 1>
  CB_DEVICE void next() {
    if ((stage += Steps) >= Stages) stage = Steps == 1 ? 0 : stage - Stages, parity ^= 1;
  }
  CB_DEVICE void skip(int steps) {
    const unsigned to = stage + steps;
    stage = to % Stages;
    parity ^= to / Stages & 1;
  }
};

template <class G>
struct Pipeline {
  using Position = Cursor<G::kStages>;

  FullBarrier full[G::kStages];
  EmptyBarrier empty[G::kStages];

  CB_DEVICE void init() {
    constexpr int kReaders = G::kTileWarps * G::kClusterSize;
    for (int stage = 0; stage < G::kStages; ++stage) {
      full[stage].init(1 + 128 * G::kGathers + 33 * G::kScaled + G::kNormalises);
      empty[stage].init(kReaders);
    }
  }

  CB_DEVICE static Position producer_start() { return {0, 1}; }

  // Waits until the stage is free, and returns the barrier that its `bytes` are to be counted on.
  CB_DEVICE uint64_t* acquire(Position at, int bytes) {
    empty[at.stage].wait(at.parity);
    full[at.stage].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&full[at.stage]);
  }

  // As acquire(), for each thread that gathers: `start_copies` runs once the stage is free.
  template <class StartCopies>
  CB_DEVICE void gather(Position at, StartCopies start_copies) {
    empty[at.stage].wait(at.parity);
    start_copies();
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full[at.stage]));
  }

  CB_DEVICE void drain(Position at) {
    for (int i = 0; i < G::kStages; ++i, at.next()) empty[at.stage].wait(at.parity);
  }

  CB_DEVICE void wait(Position at) { full[at.stage].wait(at.parity); }

  // Called by a whole warp. Lane i tells block i.
  CB_DEVICE void release(int stage, int lane, bool really = true) {
    if constexpr (G::kClusterSize > 1) {
      empty[stage].arrive(lane, really && lane < G::kClusterSize);
    } else if (really && lane == 0) {
      empty[stage].arrive();
    }
  }
};

// Keeps the compiler from moving uses of these accumulators across a wait.
template <class Register, int Count>
CB_DEVICE void fence(Register (&slab)[Count]) {
#pragma unroll
  for (Register& each : slab) cute::warpgroup_fence_operand(each);
}

CB_DEVICE void take_turn(int group) { cutlass::arch::NamedBarrier::sync(256, static_cast<uint32_t>(group)); }
CB_DEVICE void pass_turn(int group) { cutlass::arch::NamedBarrier::arrive(256, static_cast<uint32_t>(group ^ 1)); }

}  // namespace cutlass_backend::lean
