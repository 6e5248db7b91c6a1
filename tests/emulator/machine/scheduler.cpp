// Runs a grid with a fiber for each thread. A cluster starts once the earlier ones have ended, or wait for it. The seed
// decides every order.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

std::vector<std::unique_ptr<Cluster>> clusters;
std::vector<Thread*> ready;
std::unordered_map<const void*, std::vector<Thread*>> sleepers;
std::vector<std::function<void()>> quick_copies, slow_copies;  // a slow one lands only when no thread can run
jmp_buf scheduler;

template <class T>
T take(std::vector<T>& items, size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

void thread_main() {
  launch.kernel(launch.parameters);
  leave(self->warp->meeting), leave(self->block->meeting), leave(self->block->cluster->meeting);
  _longjmp(scheduler, 1);
}

// Only a fiber's start uses ucontext, whose every switch makes a system call.
void resume(Thread& thread) {
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = thread.stack, start.uc_stack.ss_size = kStackBytes, start.uc_link = nullptr;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

void land_one(std::vector<std::function<void()>>& copies) {
  self = nullptr;
  take(copies, random_below(copies.size()))();
}

// It takes the memory of a cluster that has ended, if there is one.
void start_cluster(unsigned index) {
  auto ended = std::find_if(clusters.begin(), clusters.end(), [](const auto& each) { return !each->meeting.size; });
  Cluster& cluster = ended == clusters.end() ? *clusters.emplace_back(new Cluster) : **ended;
  const unsigned count = launch.cluster_size * launch.threads;
  memset(cluster.shared, kPoison, sizeof(cluster.shared));
  cluster.blocks.clear();
  cluster.threads = std::vector<Thread>(count), cluster.warps = std::vector<Warp>(count / 32);
  cluster.meeting = {int(count)}, accesses = 0;
  for (unsigned rank = 0; rank < launch.cluster_size; ++rank) {
    cluster.blocks.push_back(
        {&cluster, index * launch.cluster_size + rank, rank, cluster.shared[rank], {int(launch.threads)}});
  }
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = cluster.threads[i];
    thread.index = i % launch.threads, thread.block = &cluster.blocks[i / launch.threads];
    thread.stack = cluster.stacks[i], thread.warp = &cluster.warps[i / 32];
    if (i % 32 == 0) thread.warp->lanes = &thread, thread.warp->meeting.size = 32;
    ready.insert(ready.begin() + random_below(i + 1), &thread);
  }
}

// The thread that woke last mostly runs next, so a warp gets as far ahead of the others as its waits allow. Each
// call draws how often it departs from that.
void run_until_all_wait() {
  const unsigned odds = 4 << 5 * random_below(3);
  while (!ready.empty() || !quick_copies.empty() || !slow_copies.empty()) {
    if (!quick_copies.empty() && (ready.empty() || !random_below(64))) {
      land_one(quick_copies);
    } else if (ready.empty()) {
      land_one(slow_copies);
    } else {
      resume(*take(ready, random_below(odds) ? ready.size() - 1 : random_below(ready.size())));
    }
    if (ready.empty() && std::exchange(has_stored, false)) wake_all(&has_stored);
  }
}

}  // namespace

unsigned random_below(unsigned limit) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 32) * limit >> 32;
}

bool run_grid() {
  std::vector<unsigned> order;
  for (unsigned i = 0; i < launch.blocks / launch.cluster_size; ++i)
    order.insert(order.begin() + random_below(i + 1), i);
  ready.clear(), sleepers.clear(), quick_copies.clear(), slow_copies.clear();
  for (const auto& cluster : clusters) cluster->meeting = {};
  if (_setjmp(after_fault)) return false;
  for (const unsigned index : order) start_cluster(index), run_until_all_wait();
  for (const auto& cluster : clusters) {
    if (cluster->meeting.size) fail_with_deadlock(cluster->threads);
  }
  return true;
}

void sleep_until_a_store() { sleep_on(&has_stored, "a poll of global memory"); }

void sleep_on(const void* object, const char* reason) {
  self->awaited = object, self->reason = reason, self->frame = __builtin_frame_address(0);
  sleepers[object].push_back(self);
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
  self->awaited = nullptr;
}

void wake_all(const void* object) {
  for (auto& waiting = sleepers[object]; !waiting.empty();)
    ready.push_back(take(waiting, random_below(waiting.size())));
}

void later(std::function<void()> landing) {
  (random_below(2) ? quick_copies : slow_copies).push_back(std::move(landing));
}

Place place() {
  return {{self->index}, {self->block->index}, {launch.threads, 1, 1}, {launch.blocks, 1, 1}, self->block->rank};
}

}  // namespace emulator
