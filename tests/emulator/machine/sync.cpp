// Barriers of every kind, and the instructions by which a warp's lanes trade values.
#include "machine.h"

namespace emulator {
namespace {

void release_if_complete(Meeting& meeting) {
  if (!meeting.arrived || meeting.arrived < meeting.size) return;
  meeting.arrived = 0, ++meeting.round;
  wake_all(&meeting);
}

void meet(Meeting& meeting, const char* reason, bool waits = true) {
  const unsigned round = meeting.round;
  ++meeting.arrived;
  release_if_complete(meeting);
  while (waits && meeting.round == round) sleep_on(&meeting, reason);
}

// It lives in the barrier's own eight bytes, so the tag shows one that was never initialised, or was overwritten.
struct Mbarrier {
  static constexpr int kTag = 0x2b5;
  int64_t tag : 11, phase : 2, arrivals : 15, missing : 15, bytes : 21;
};

Mbarrier& mbarrier_at(const Block& block, unsigned offset) {
  auto& barrier = *reinterpret_cast<Mbarrier*>(shared_at(block, offset, 8));
  if (barrier.tag != Mbarrier::kTag) fail("block %u has no initialised mbarrier at offset %u", block.index, offset);
  return barrier;
}

// Lane 8 * i + r names row r of matrix i. Of each matrix, lane 4 * r + c holds word c of row r.
void move_matrices(const char* instruction, const void* row, uint32_t* into, const uint32_t* from) {
  const uint64_t* rows = exchange(instruction, shared_offset(instruction, row, 16, 16));
  for (unsigned i = 0, lane = self->index % 32; i < 4; ++i) {
    uint32_t& word = reinterpret_cast<uint32_t*>(shared_memory() + rows[8 * i + lane / 4])[lane % 4];
    into ? into[i] = word : word = from[i];
  }
  sync_warp(instruction);
}

}  // namespace

void leave(Meeting& meeting) { --meeting.size, release_if_complete(meeting); }

// Returns what each lane offered, and poison for a lane that has exited.
const uint64_t* exchange(const char* instruction, uint64_t offer) {
  Warp& warp = *self->warp;
  if (warp.meeting.arrived && warp.instruction != instruction && strcmp(warp.instruction, instruction)) {
    fail("this lane is at %s, while others of its warp are at %s", instruction, warp.instruction);
  }
  uint64_t* offers = warp.offers[warp.meeting.round % 2];
  if (!warp.meeting.arrived) memset(offers, kPoison, sizeof(warp.offers[0]));
  warp.instruction = instruction, offers[self->index % 32] = offer;
  meet(warp.meeting, instruction);
  return offers;
}

void sync_warp(const char* instruction) { exchange(instruction, 0); }

uint64_t shuffle(uint64_t value, int from_lane) { return exchange("a shuffle", value)[from_lane]; }

unsigned ballot(bool vote) {
  const uint64_t* votes = exchange("a vote", vote);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(votes[lane] == 1) << lane;
  return mask;
}

void load_matrices(const void* row, uint32_t (&words)[4]) { move_matrices("ldmatrix", row, words, nullptr); }
void store_matrices(void* row, const uint32_t (&words)[4]) { move_matrices("stmatrix", row, nullptr, words); }

void sync_block() { meet(self->block->meeting, "__syncthreads"); }
void sync_cluster() { meet(self->block->cluster->meeting, "cluster_sync"); }

void named_barrier(unsigned id, int threads, bool waits) {
  if (id >= 16 || threads % 32) fail("there is no named barrier %u for %d threads", id, threads);
  sync_warp("a named barrier");
  Meeting& meeting = self->block->named[id];
  if (meeting.arrived && meeting.size != threads) fail("named barrier %u is given two different sizes", id);
  meeting.size = threads;
  meet(meeting, "a named barrier", waits);
}

void mbarrier_init(const void* barrier, int arrivals) {
  if (arrivals < 1 || arrivals >= 1 << 14) fail("an mbarrier for %d arrivals is not modelled", arrivals);
  const unsigned offset = shared_offset("an mbarrier", barrier, 8, 8);
  *reinterpret_cast<Mbarrier*>(shared_memory() + offset) = {Mbarrier::kTag, 0, arrivals, arrivals, 0};
}

// Bytes may land before they are expected, so their count can be negative.
void mbarrier_update(Block& block, unsigned offset, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier_at(block, offset);
  if (arrivals > barrier.missing) fail("the mbarrier at offset %u gets too many arrivals in one phase", offset);
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing || barrier.bytes) return;
  barrier.phase ^= 1, barrier.missing = barrier.arrivals;
  wake_all(&barrier);
}

void mbarrier_arrive(const void* barrier, unsigned rank, int expected_bytes) {
  std::vector<Block>& blocks = self->block->cluster->blocks;
  if (rank >= blocks.size()) fail("the cluster has no block of rank %u", rank);
  mbarrier_update(blocks[rank], shared_offset("an mbarrier", barrier, 8, 8), 1, expected_bytes);
}

void mbarrier_wait(const void* barrier, unsigned parity) {
  if (parity > 1) fail("%u is not a parity", parity);
  const unsigned offset = shared_offset("an mbarrier", barrier, 8, 8);
  while (unsigned(mbarrier_at(*self->block, offset).phase) == parity) sleep_on(barrier, "an mbarrier");
}

// Empty if the object is not an mbarrier.
std::string describe_mbarrier(const Block& block, const void* object) {
  const size_t offset = uintptr_t(object) - uintptr_t(block.shared);
  if (offset >= launch.shared_bytes) return "";
  const Mbarrier& barrier = *static_cast<const Mbarrier*>(object);
  char text[128];
  snprintf(text, sizeof(text), " (offset %zu, parity %d) that lacks %d of %d arrivals and %d bytes", offset,
           int(barrier.phase), int(barrier.missing), int(barrier.arrivals), int(barrier.bytes));
  return text;
}

}  // namespace emulator
