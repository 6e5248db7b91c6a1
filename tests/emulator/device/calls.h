// What a kernel asks of the emulated machine. Each call acts for the CUDA thread that is running.
#pragma once

#include <stdint.h>

namespace emulator {

struct Place {
  struct {
    unsigned x, y, z;
  } thread, block, threads, blocks;
  unsigned rank;  // of the block in its cluster
};
Place place();
char* shared_memory();
[[noreturn]] void trap();
void sleep_until_a_store();

// A whole warp must make each of these calls together.
void sync_warp(const char* instruction);
uint64_t shuffle(uint64_t value, int from_lane);
unsigned ballot(bool vote);
void load_matrices(const void* row, uint32_t (&words)[4]);
void store_matrices(void* row, const uint32_t (&words)[4]);

void sync_block();
void sync_cluster();
void named_barrier(unsigned id, int threads, bool waits);

void mbarrier_init(const void* barrier, int arrivals);
void mbarrier_arrive(const void* barrier, unsigned rank, int expected_bytes);
void mbarrier_wait(const void* barrier, unsigned parity);

struct Corner {
  int x, y, z;
};
void tma_load(const void* map, const void* barrier, unsigned ranks, void* to, Corner corner);
void tma_store(const void* map, const void* from, Corner corner);
void tma_prefetch(const void* map, Corner corner);
void mbarrier_expect(const void* barrier, int bytes);
void bulk_load(const void* from, const void* barrier, void* to, unsigned bytes);
void cp_async(const void* from, void* to, unsigned bytes, bool reads);
void arrive_after_cp_async(const void* barrier);

// A thread puts these copies into groups, and can wait until only its newest groups are in flight.
enum class Copy { kCpAsync, kTmaStore };
void commit_copies(Copy kind);
void wait_for_copies(Copy kind, unsigned newest);

enum class Type { BF16, F16, E4M3, E5M2, TF32, S8 };
float decode(Type type, unsigned bits);
unsigned encode(Type type, float value);

// One thread's part in a WGMMA.
struct Wgmma {
  int n;
  Type a_type, b_type;
  bool a_k_major, b_k_major, a_in_registers;
  uint32_t a_words[4];
  uint64_t a, b;
  void* accumulators;
  bool accumulates;
};
void wgmma_issue(const Wgmma& wgmma);
void wgmma_commit();
void wgmma_wait(unsigned newest);

}  // namespace emulator
