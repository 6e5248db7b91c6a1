// Stands in for the parts of CUTLASS's arch layer that `lean` uses.
#pragma once

#include "builtins.h"

namespace cutlass::arch {

struct ClusterBarrier {
  uint64_t state;

  void init(uint32_t arrivals) const { emulator::mbarrier_init(this, arrivals); }
  void wait(uint32_t parity) const { emulator::mbarrier_wait(this, parity); }
  void arrive() const { arrive(emulator::place().rank); }
  void arrive(uint32_t rank, uint32_t really = true) const {
    if (really) emulator::mbarrier_arrive(this, rank, 0);
  }
};

struct ClusterTransactionBarrier : ClusterBarrier {
  void arrive_and_expect_tx(uint32_t bytes) const { emulator::mbarrier_arrive(this, emulator::place().rank, bytes); }
  void expect_transaction(uint32_t bytes) const { emulator::mbarrier_expect(this, bytes); }
};

// CUTLASS keeps the first eight of the hardware's barriers for itself.
struct NamedBarrier {
  static void sync(uint32_t threads, uint32_t id) { emulator::named_barrier(8 + id, threads, true); }
  static void arrive(uint32_t threads, uint32_t id) { emulator::named_barrier(8 + id, threads, false); }
};

inline void cpasync_barrier_arrive_noinc(const uint64_t* barrier) { emulator::arrive_after_cp_async(barrier); }

// Neither the memory model nor registers are modelled.
inline void fence_barrier_init() {}
inline void fence_view_async_shared() {}
template <int Registers>
void warpgroup_reg_alloc() {}
template <int Registers>
void warpgroup_reg_dealloc() {}

}  // namespace cutlass::arch

namespace cute {

using uint128_t = unsigned __int128;

inline uint32_t cast_smem_ptr_to_uint(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::shared_memory();
}
inline void cluster_sync() { emulator::sync_cluster(); }
inline bool elect_one_sync() { return emulator::sync_warp("elect_one_sync"), emulator::lane() == 0; }

struct SM75_U32x4_LDSM_N {
  static void copy(const uint128_t& row, uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    uint32_t words[4];
    emulator::load_matrices(&row, words);
    a = words[0], b = words[1], c = words[2], d = words[3];
  }
};
struct SM90_U32x4_STSM_N {
  static void copy(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint128_t& row) {
    emulator::store_matrices(&row, {a, b, c, d});
  }
};

template <class T>
struct SM80_CP_ASYNC_CACHEGLOBAL_ZFILL {
  static_assert(sizeof(T) == 16);
  static void copy(const T& from, T& to, bool reads) { emulator::cp_async(&from, &to, 16, reads); }
};
template <class T>
struct SM80_CP_ASYNC_CACHEALWAYS {
  static void copy(const T& from, T& to) { emulator::cp_async(&from, &to, sizeof(T), true); }
};
inline void cp_async_fence() { emulator::commit_copies(emulator::Copy::kCpAsync); }
template <int Newest>
void cp_async_wait() {
  if (Newest == 0) cp_async_fence();  // CUTLASS then uses cp.async.wait_all, which commits first
  emulator::wait_for_copies(emulator::Copy::kCpAsync, Newest);
}

namespace TMA {
enum class CacheHintSm90 : uint64_t { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };
}

struct SM90_BULK_COPY_G2S {
  static void copy(const void* from, uint64_t* barrier, void* to, int bytes) {
    emulator::bulk_load(from, barrier, to, bytes);
  }
};
struct SM90_TMA_LOAD_3D {
  static void copy(const void* map, uint64_t* barrier, uint64_t, void* to, int x, int y, int z) {
    emulator::tma_load(map, barrier, 1 << emulator::place().rank, to, {x, y, z});
  }
  struct PREFETCH {
    static void copy(const void* map, int x, int y, int z) { emulator::tma_prefetch(map, {x, y, z}); }
  };
};
struct SM90_TMA_LOAD_MULTICAST_3D {
  static void copy(const void* map, uint64_t* barrier, uint16_t ranks, uint64_t, void* to, int x, int y, int z) {
    emulator::tma_load(map, barrier, ranks, to, {x, y, z});
  }
};
struct SM90_TMA_STORE_3D {
  static void copy(const void* map, const void* from, int x, int y, int z) {
    emulator::tma_store(map, from, {x, y, z});
  }
};
inline void tma_store_fence() {}
inline void tma_store_arrive() { emulator::commit_copies(emulator::Copy::kTmaStore); }
template <int Newest>
void tma_store_wait() {
  emulator::wait_for_copies(emulator::Copy::kTmaStore, Newest);
}

inline void warpgroup_arrive() { emulator::sync_warp("warpgroup_arrive"); }
inline void warpgroup_commit_batch() { emulator::wgmma_commit(); }
template <int Newest>
void warpgroup_wait() {
  emulator::wgmma_wait(Newest);
}
void warpgroup_fence_operand(auto&) {}

namespace SM90::GMMA {

enum class Major { K, MN };
enum class ScaleOut { Zero, One };

// source.py turns the name of each of CUTLASS's atoms into one of these. The accumulators must lie in one array.
template <int N, emulator::Type A, emulator::Type B, bool AInRegisters, Major AMajor = Major::K,
          Major BMajor = Major::K>
struct Atom {
  static void fma(uint64_t a, uint64_t b, auto& first, const auto&... rest)
    requires(!AInRegisters && sizeof...(rest) == N / 2)
  {
    issue({.a = a, .b = b, .accumulators = &first}, (rest, ...));
  }
  static void fma(uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t b, auto& first, const auto&... rest)
    requires(AInRegisters && sizeof...(rest) == N / 2)
  {
    issue({.a_words = {a0, a1, a2, a3}, .b = b, .accumulators = &first}, (rest, ...));
  }

 private:
  static void issue(emulator::Wgmma wgmma, ScaleOut scale) {
    wgmma.n = N, wgmma.a_type = A, wgmma.b_type = B, wgmma.a_in_registers = AInRegisters;
    wgmma.a_k_major = AMajor == Major::K, wgmma.b_k_major = BMajor == Major::K;
    wgmma.accumulates = scale == ScaleOut::One;
    emulator::wgmma_issue(wgmma);
  }
};

}  // namespace SM90::GMMA
}  // namespace cute
