// Where each group starts. The offsets stay on the device, so every block works this out for itself, in shared memory.
#pragma once

#include <cutlass_backend/lean/geometry.cuh>

namespace cutlass_backend::lean {

// Group number kGroups is what lies past the last offset. Both arrays end with a total.
template <class G>
struct GroupTable {
  int start[G::kGroups + 2];
  unsigned first_tile[G::kGroups + 2];  // with ragged rows: how many rows of the clusters' tiles come before

  // One warp runs it, and each lane takes a few neighbouring groups. Whatever the offsets hold, the groups come out in
  // order, and within the `length` of the ragged axis.
  CB_DEVICE void fill(const Bound& offsets, int length, int lane) {
    constexpr int kEach = ceil_div(G::kGroups + 1, 32), kRows = G::kTileM * G::kClusterM;
    int ends[kEach], end = 0;
#pragma unroll
    for (int i = 0, group = lane * kEach; i < kEach; ++i, ++group) {
      ends[i] = end = max(end, group < G::kGroups ? min(element_of<int>(offsets, group), length) : length);
    }
    const int earliest = of_earlier_lanes(end, lane, [](int a, int b) { return max(a, b); });

    int tiles[kEach], count = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ends[i] = max(ends[i], earliest);
      tiles[i] = count += ceil_div(ends[i] - (i ? ends[i - 1] : earliest), kRows);
    }
    const int before = of_earlier_lanes(count, lane, [](int a, int b) { return a + b; });

    if (lane == 0) start[0] = first_tile[0] = 0;
#pragma unroll
    for (int i = 0, group = lane * kEach; i < kEach; ++i, ++group) {
      if (group <= G::kGroups) start[group + 1] = ends[i], first_tile[group + 1] = before + tiles[i];
    }
  }

  CB_DEVICE Span span(int group) const { return {start[group], start[group + 1]}; }

  // The group that has this row of tiles: the last that starts no later. Empty groups before it start there too.
  CB_DEVICE int owner(unsigned tile) const {
    int group = 0;
#pragma unroll
    for (int left = G::kGroups + 1; left > 1; left -= left / 2) {
      if (first_tile[group + left / 2] <= tile) group += left / 2;
    }
    return group;
  }

 private:
  // Combines the values of all lanes before this one. The first lane gets 0.
  template <class Combine>
  CB_DEVICE static int of_earlier_lanes(int value, int lane, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(~0u, value, distance);
      if (lane >= distance) value = combine(value, other);
    }
    const int previous = __shfl_up_sync(~0u, value, 1);
    return lane ? previous : 0;
  }
};

}  // namespace cutlass_backend::lean
