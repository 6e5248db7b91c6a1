// Reductions in an epilogue. A warp reduces fixed groups of rows or columns, in a fixed order, and stores one fp32 for
// each group. cutlass_backend/ir/reduction.py gives the meaning.
#pragma once

#include <cutlass_backend/access.cuh>
#include <cutlass_backend/math.cuh>

namespace cutlass_backend {

constexpr int kGroupRows = 16, kGroupColumns = 64;

enum class Combine { kSum, kProduct, kMax, kMin, kM2, kSumExp };
enum class Over { kRows, kColumns };

template <Combine How>
struct Combiner {
  CB_DEVICE static float identity() {
    const float infinity = __uint_as_float(0x7f800000u);
    return How == Combine::kSum ? 0.f : How == Combine::kProduct ? 1.f : How == Combine::kMax ? -infinity : infinity;
  }
  CB_DEVICE static float combine(float a, float b) {
    if constexpr (How == Combine::kSum) return a + b;
    if constexpr (How == Combine::kProduct) return a * b;
    return How == Combine::kMax ? math::maximum(a, b) : math::minimum(a, b);
  }
};

// An output that holds partial results.
template <Combine How, Over What>
struct Partials : InMemory<f32, Step::kStrided, Step::kStrided, Step::kStrided, Align::kElement>, Combiner<How> {
  static constexpr Combine kCombine = How;
  static constexpr bool kOverRows = What == Over::kRows;
};

template <class Access>
constexpr bool kReduces = false;
template <Combine How, Over What>
constexpr bool kReduces<Partials<How, What>> = true;

// The tensor cores' accumulator layout: a thread's values 2p and 2p + 1 are neighbours in a row, at this place in its
// warp's 16 rows.
CB_DEVICE int pair_row(int pair, int lane) { return lane / 4 + pair % 2 * 8; }
CB_DEVICE int pair_column(int pair, int lane) { return pair / 2 * 8 + lane % 4 * 2; }

// Where a warp's 16 rows of values start, in an output of m by n.
struct Patch {
  int batch, row, column, m, n, lane;
};

// Replaces the values past the output's edge with some that change no result.
template <class Access, int N>
CB_DEVICE void mask(const Patch& patch, Values<float, N>& values) {
  __syncwarp();  // keeps this a branch, which few patches take, and not a select for every value
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool outside = Access::kOverRows ? patch.row + pair_row(i / 2, patch.lane) >= patch.m
                                           : patch.column + pair_column(i / 2, patch.lane) + i % 2 >= patch.n;
    if (outside) values[i] = Access::identity();
  }
}

// Reduces the patches of one set of 16 rows, which must come from left to right.
template <class Access>
class Reducer {
 public:
  // Called by a whole warp. `ends_group` says that the patch ends on a multiple of kGroupColumns.
  template <int N>
  CB_DEVICE void take(const Bound& partials, const Patch& patch, Values<float, N> values, bool ends_group) {
    static_assert(N >= 4 && kGroupColumns % (2 * N) == 0, "a patch is 8, 16, 32 or 64 columns wide");
    if (Access::kOverRows ? patch.row + kGroupRows > patch.m : patch.column + 2 * N > patch.n)
      mask<Access>(patch, values);
    if constexpr (Access::kOverRows) {
      over_rows(partials, patch, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) running_[i / 2 % 2] = Access::combine(running_[i / 2 % 2], values[i]);
      if (ends_group) end_columns(partials, patch);
    }
  }

 private:
  // Two lanes, `distance` apart, each end up with the result for one of two values.
  CB_DEVICE static float exchange(float lower, float upper, int lane, int distance) {
    const bool is_upper = lane & distance;
    return Access::combine(is_upper ? upper : lower, __shfl_xor_sync(~0u, is_upper ? lower : upper, distance));
  }

  // Of `Count` columns that two lanes share, each keeps half. Returns where this lane's started.
  template <int Count>
  CB_DEVICE static int halve(float* columns, int lane, int distance) {
    constexpr int kKept = Count / 2;
#pragma unroll
    for (int j = 0; j < ceil_div(Count, 2); ++j) columns[j] = exchange(columns[j], columns[j + kKept], lane, distance);
    return lane & distance ? kKept : 0;
  }

  // Eight lanes share a column. Halving what each keeps at every step takes 14 shuffles for 64 columns, and not 48.
  template <int N>
  CB_DEVICE static void over_rows(const Bound& partials, const Patch& patch, const Values<float, N>& values) {
    float columns[N / 2];
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      columns[j] = Access::combine(values[j / 2 * 4 + j % 2], values[j / 2 * 4 + j % 2 + 2]);
    }
    int first = halve<N / 2>(columns, patch.lane, 16);
    first += halve<ceil_div(N, 4)>(columns, patch.lane, 8);
    first += halve<ceil_div(N, 8)>(columns, patch.lane, 4);
#pragma unroll
    for (int j = 0; j < ceil_div(N, 16); ++j) {
      const int column = patch.column + pair_column((first + j) / 2 * 2, patch.lane) + (first + j) % 2;
      if (patch.row < patch.m && column < patch.n) {
        *Access::address(partials, patch.batch, patch.row / kGroupRows, column) = columns[j];
      }
    }
  }

  // Four lanes share two rows.
  CB_DEVICE void end_columns(const Bound& partials, const Patch& patch) {
    const float half = exchange(running_[0], running_[1], patch.lane, 1), result = exchange(half, half, patch.lane, 2);
    const int row = patch.row + pair_row(patch.lane % 2, patch.lane), group = patch.column / kGroupColumns;
    if (patch.lane % 4 < 2 && row < patch.m && group * kGroupColumns < patch.n) {
      *Access::address(partials, patch.batch, row, group) = result;
    }
    running_[0] = running_[1] = Access::identity();
  }

  float running_[2] = {Access::identity(), Access::identity()};
};

// Gives Welford's M2 for a group of values. It sums their distances from the group's first value, and not the values
// themselves, so that a large mean costs no digits.
struct Moments {
  float shift, sum = 0.f, squares = 0.f;

  CB_DEVICE void add(float value) {
    const float distance = value - shift;
    sum += distance, squares += distance * distance;
  }
  // Adds the sums of the lane that is `distance` away, which must have the same shift. Called by a whole warp.
  CB_DEVICE void merge(int distance) {
    sum += __shfl_xor_sync(~0u, sum, distance), squares += __shfl_xor_sync(~0u, squares, distance);
  }
  CB_DEVICE float m2(int count) const { return math::maximum(squares - sum / count * sum, 0.f); }
};

template <>
class Reducer<Partials<Combine::kM2, Over::kRows>> {
  using Access = Partials<Combine::kM2, Over::kRows>;

 public:
  // Eight lanes share a column, and each has two of its rows. Lanes 0 to 3 have the first row.
  template <int N>
  CB_DEVICE void take(const Bound& partials, const Patch& patch, const Values<float, N>& values, bool) {
    const int rows = min(kGroupRows, patch.m - patch.row);
#pragma unroll
    for (int j = 0; j < N / 2; ++j) {
      const int upper = j / 2 * 4 + j % 2, column = patch.column + pair_column(upper / 2, patch.lane) + j % 2;
      Moments moments{__shfl_sync(~0u, values[upper], patch.lane % 4)};
      if (pair_row(0, patch.lane) < rows) moments.add(values[upper]);
      if (pair_row(1, patch.lane) < rows) moments.add(values[upper + 2]);
      moments.merge(4), moments.merge(8), moments.merge(16);
      if (patch.lane < 4 && rows > 0 && column < patch.n) {
        *Access::address(partials, patch.batch, patch.row / kGroupRows, column) = moments.m2(rows);
      }
    }
  }
};

template <>
class Reducer<Partials<Combine::kM2, Over::kColumns>> {
  using Access = Partials<Combine::kM2, Over::kColumns>;

 public:
  // Four lanes share two rows. The first of them has the first column.
  template <int N>
  CB_DEVICE void take(const Bound& partials, const Patch& patch, const Values<float, N>& values, bool ends_group) {
    const int group = patch.column / kGroupColumns, columns = min(kGroupColumns, patch.n - group * kGroupColumns);
    if (patch.column % kGroupColumns == 0) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) rows_[pair] = Moments{__shfl_sync(~0u, values[2 * pair], 0, 4)};
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (patch.column + pair_column(i / 2, patch.lane) + i % 2 < patch.n) rows_[i / 2 % 2].add(values[i]);
    }
    if (!ends_group) return;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int row = patch.row + pair_row(pair, patch.lane);
      rows_[pair].merge(1), rows_[pair].merge(2);
      if (patch.lane % 4 == 0 && row < patch.m && columns > 0) {
        *Access::address(partials, patch.batch, row, group) = rows_[pair].m2(columns);
      }
    }
  }

 private:
  Moments rows_[2] = {};
};

// The sum of exp(value - largest), as an online softmax keeps it. While all values are -inf, the sum is 0.
struct Exponentials {
  float largest = Combiner<Combine::kMax>::identity(), sum = 0.f;

  // A value may be added once the largest is at least as large.
  CB_DEVICE void raise_to(float value) {
    const float before = largest;
    largest = math::maximum(largest, value);
    sum *= weight(before);
  }
  CB_DEVICE void add(float value) { sum += weight(value); }
  // Adds the sum of the lane that is `distance` away. Called by a whole warp.
  CB_DEVICE void merge(int distance) {
    raise_to(__shfl_xor_sync(~0u, largest, distance));
    sum += __shfl_xor_sync(~0u, sum, distance);
  }

 private:
  CB_DEVICE float weight(float value) const { return fast::exp(value - (largest < -kLargestFloat ? 0.f : largest)); }
  static constexpr float kLargestFloat = 3.4028235e38f;
};

template <>
class Reducer<Partials<Combine::kSumExp, Over::kColumns>> {
  using Access = Partials<Combine::kSumExp, Over::kColumns>;
  using Max = Partials<Combine::kMax, Over::kColumns>;

 public:
  // Four lanes share two rows.
  template <int N>
  CB_DEVICE void take(const Bound& partials, const Patch& patch, Values<float, N> values, bool ends_group) {
    if (patch.column + 2 * N > patch.n) mask<Max>(patch, values);
    float largest[2] = {values[0], values[2]};
#pragma unroll
    for (int i = 0; i < N; ++i) largest[i / 2 % 2] = Max::combine(largest[i / 2 % 2], values[i]);
    rows_[0].raise_to(largest[0]), rows_[1].raise_to(largest[1]);
#pragma unroll
    for (int i = 0; i < N; ++i) rows_[i / 2 % 2].add(values[i]);
    if (!ends_group) return;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int row = patch.row + pair_row(pair, patch.lane), group = patch.column / kGroupColumns;
      rows_[pair].merge(1), rows_[pair].merge(2);
      if (patch.lane % 4 == 0 && row < patch.m && group * kGroupColumns < patch.n) {
        *Access::address(partials, patch.batch, row, group) = rows_[pair].sum;
      }
      rows_[pair] = {};
    }
  }

 private:
  Exponentials rows_[2];
};

}  // namespace cutlass_backend
