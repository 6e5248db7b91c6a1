// The state of the clusters that are running, and what the machine's files offer to one another.
#pragma once

#include <setjmp.h>
#include <string.h>

#include <deque>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "../device/calls.h"

namespace emulator {

constexpr int kPoison = 0xff;  // bytes that are NaN in every float type
constexpr size_t kStackBytes = 129 * 1024, kSharedWindow = 256 * 1024;

// Threads that wait for one another. A thread that has exited no longer counts.
struct Meeting {
  int size = 0, arrived = 0;
  unsigned round = 0;
};

// One thread's copies of one kind, numbered as they were issued.
struct Copies {
  unsigned issued = 0;
  std::set<unsigned> in_flight;
  std::vector<unsigned> group_ends;
  std::deque<std::pair<unsigned, unsigned>> arrivals;  // the copies to wait for, and the offset of an mbarrier
};

struct Thread;

struct Warp {
  Meeting meeting;
  Thread* lanes;
  const char* instruction;  // that the lanes are meeting at
  uint64_t offers[2][32];   // those of one round stay readable during the next
  std::deque<unsigned> wgmma_group_ends;
  unsigned wgmmas_done = 0;
};

struct Cluster;

struct Block {
  Cluster* cluster;
  unsigned index, rank;
  char* shared;
  Meeting meeting, named[16];
};

struct Thread {
  unsigned index;
  Block* block;
  Warp* warp;
  char* stack;
  jmp_buf context;
  bool started = false;
  // While it sleeps: on what, that in words, and its innermost stack frame.
  const void* awaited = nullptr;
  const char* reason;
  void* frame;
  Copies copies[2];
  std::deque<Wgmma> wgmmas;
};

struct Cluster {
  static constexpr unsigned kMostThreads = 2 * 1024;
  alignas(1024) char shared[2][kSharedWindow], stacks[kMostThreads][kStackBytes];
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  Meeting meeting;
};

struct Launch {
  void (*kernel)(const void*);
  const char* parameters;
  size_t parameter_bytes;
  unsigned blocks, cluster_size, threads, shared_bytes;
};

inline Launch launch;
inline Thread* self;  // null while a copy lands

// scheduler.cpp
inline uint64_t random_state;
unsigned random_below(unsigned limit);
bool run_grid();
void sleep_on(const void* object, const char* reason);
void wake_all(const void* object);
void later(std::function<void()> landing);

// faults.cpp
inline std::string fault;
inline jmp_buf after_fault;
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail_with_deadlock(const std::vector<Thread>& threads);
bool is_in_kernel_library(const void* address);

// sync.cpp
void leave(Meeting& meeting);
const uint64_t* exchange(const char* instruction, uint64_t offer);
void mbarrier_update(Block& block, unsigned offset, int arrivals, int bytes);
std::string describe_mbarrier(const Block& block, const void* barrier);

// memory.cpp
struct Tensor {
  const char *name, *start;
  size_t bytes;
  bool writable;
};
inline std::vector<Tensor> tensors;
inline uint64_t accesses;  // the plain loads and stores of this cluster so far
inline bool has_stored;    // to global memory, since the threads that poll it last looked
constexpr uint64_t kMostAccesses = 1ull << 31;
bool is_global(const void* address, size_t bytes, bool writes);
void check_global(const char* what, const void* address, size_t bytes, bool writes, size_t alignment);
unsigned shared_offset(const char* what, const void* address, size_t bytes, size_t alignment);
char* shared_at(const Block& block, size_t offset, size_t bytes);

// Within lines of `width` bytes, the 16-byte pieces change places according to the higher bits of their address.
inline unsigned swizzled(unsigned offset, unsigned width) { return offset ^ (offset / 128 & (width / 16 - 1)) * 16; }

// What the driver puts into a CUtensorMap.
struct TensorMap {
  static constexpr uint64_t kTag = 0x70616d726f736e65;
  uint64_t tag, base, extents[3], pitches[2];
  unsigned box[3], element_bytes, swizzle_bytes;
  bool rounds_to_tf32;
};

}  // namespace emulator
