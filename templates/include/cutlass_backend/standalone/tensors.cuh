// The tensors of a standalone program.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include <cutlass_backend/reduction.cuh>
#include <cutlass_backend/routing.cuh>
#include <vector>

namespace cutlass_backend::standalone {

constexpr int kMismatch = 1, kFailure = 2;  // exit statuses
constexpr int kBlocks = 4096, kThreads = 256;

inline void require(const char* error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", error);
  exit(kFailure);
}
inline void require(cudaError_t status) { require(status ? cudaGetErrorString(status) : nullptr); }

// Calls `visit` with each index below `count`, shared out over the grid.
template <class Visit>
CB_DEVICE void for_each_index(i64 count, Visit visit) {
  for (i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x; i < count; i += gridDim.x * i64(blockDim.x)) visit(i);
}

// Memory in which every float is NaN.
inline void* poisoned(i64 bytes) {
  void* memory = nullptr;
  if (bytes == 0) return memory;
  require(cudaMalloc(&memory, bytes));
  require(cudaMemset(memory, 0xff, bytes));
  return memory;
}

// The multiples of `unit` from `lowest` on. They are few and small, so that their products sum exactly.
struct Levels {
  int count, lowest;
  float unit;
};

template <class T>
__global__ void fill(T* data, i64 count, unsigned seed, Levels levels) {
  for_each_index(count, [&](i64 i) {
    unsigned long long x = (i + 1) * 0x9e3779b97f4a7c15ull + seed * 0xd1b54a32d192ed03ull;
    x = (x ^ x >> 31) * 0xbf58476d1ce4e5b9ull;
    const int random = (x ^ x >> 29) >> 20 & 0xffff;
    data[i] = narrow<T>(static_cast<Wide<T>>((levels.lowest + random % levels.count) * levels.unit));
  });
}

// A tensor laid out as `Access` says, with pitches in multiples of `alignment` bytes. With no levels it is poisoned.
template <class Access>
Bound make_tensor(int batch, int rows, int columns, Levels levels = {},
                  int alignment = Access::kAlign == Align::kElement ? 1 : 16) {
  using T = typename Access::Element;
  Bound tensor{};
  tensor.view.rows = rows, tensor.view.columns = columns;
  if (Access::kAlign == Align::kWhole && columns * sizeof(T) % 16) require("this kernel needs rows of whole 16 bytes");
  const int unit = ceil_div(alignment, sizeof(T));
  i64 span = 1;
  const auto lay_out = [&](Axis& axis, Step step, int extent) {
    if (step == Step::kNone) return;
    axis.stride = span;
    if (step == Step::kSplit) {
      axis.period = Access::kRunRows ? Access::kRunRows : ceil_div(extent, 3), axis.outer_stride = span * axis.period;
    }
    span = (span * extent + unit - 1) / unit * unit;
  };
  if (Access::kRow == Step::kUnit) lay_out(tensor.view.row, Access::kRow, rows);
  lay_out(tensor.view.column, Access::kColumn, columns);
  if (Access::kRow != Step::kUnit) lay_out(tensor.view.row, Access::kRow, rows);
  if (batch > 1 || Access::kBatch == Step::kSplit) lay_out(tensor.view.batch, Access::kBatch, batch);

  static unsigned seed = 0;
  tensor.datum.pointer = poisoned(span * sizeof(T));
  if (levels.count) fill<<<kBlocks, kThreads>>>(static_cast<T*>(tensor.datum.pointer), span, ++seed, levels);
  return tensor;
}

// As in ir/problem.py: lines start on multiples of `Start` bytes, and their length is a multiple of `Whole`.
template <class T, bool KMajor, int Start, int Whole>
struct Operand : InMemory<T, Step::kStrided, KMajor ? Step::kStrided : Step::kUnit,
                          KMajor ? Step::kUnit : Step::kStrided, Align::kElement> {
  // Floats are scaled for a sum of `terms`. FP8 tensor cores keep few bits of a sum, so bytes get few levels.
  static Bound make(int batch, int rows, int k, int terms) {
    if ((KMajor ? k : rows) * sizeof(T) % Whole) require("this kernel needs an operand with better aligned sizes");
    const float scale = kSame<T, i8> ? 2 : exp2f(-fminf(roundf(log2f(terms) / 2), 8));
    const Levels levels = sizeof(T) == 1 ? Levels{5, -2, scale / 2} : Levels{64, -32, scale / 16};
    return make_tensor<Operand>(batch, rows, k, levels, Start);
  }
};

// Its rows are tiles of eight, as cutlass_backend/ir/int4.py has them. It loads a nibble.
template <bool KMajor, int Start, int Whole>
struct Operand<i4, KMajor, Start, Whole> : InMemory<i32, Step::kNone, Step::kStrided, Step::kUnit, Align::kWhole> {
  static Bound make(int batch, int rows, int k, int) {
    if (batch > 1 || rows % 8 || k % 128)
      require("int4 weights need a multiple of 8 rows and of 128 terms, and no batch");
    Bound bytes = make_tensor<Operand<u8, true, 16, 16>>(1, rows / 8, 4 * k, {256, 0, 1});
    bytes.view.row.stride /= 4, bytes.view.columns /= 4;
    return bytes;
  }
  CB_DEVICE static float load(const Bound& tensor, int, int row, int k) {
    const int lane = row % 8 * 4 + k % 8 / 2,
              word = *address(tensor, 0, row / 8, k / 128 * 128 + lane * 4 + k / 32 % 4);
    return word >> 4 * (k % 2 * 4 + k / 8 % 4) & 15;
  }
};

// Its even terms are the low nibbles.
template <bool KMajor, int Start, int Whole>
struct Operand<u4, KMajor, Start, Whole> : InMemory<u8, Step::kNone, Step::kStrided, Step::kUnit, Align::kWhole> {
  static Bound make(int batch, int rows, int k, int) {
    if (batch > 1 || k % 128) require("int4 weights need a multiple of 128 terms, and no batch");
    return make_tensor<Operand<u8, true, 16, 16>>(1, rows, k / 2, {256, 0, 1});
  }
  CB_DEVICE static float load(const Bound& tensor, int, int row, int k) {
    return *address(tensor, 0, row, k / 2) >> k % 2 * 4 & 15;
  }
};

// Each is an fp32 whose halves are both small bf16 numbers, so it also serves as the scale and the zero of int4.
using ScaleWords = InMemory<f32, Step::kStrided, Step::kUnit, Step::kStrided, Align::kElement>;

using Squares = ScaleWords;  // of a deferred norm

template <class Scales>
void make_scales(Bound* part, int batch, int rows, int k) {
  if constexpr (Scales::kScaled) {
    using Halves = InMemory<bf16, Step::kStrided, Step::kUnit, Step::kStrided, Align::kElement>;
    const int blocks = ceil_div(rows, Scales::kBlockRows);
    Bound& scales = part[Scales::kSlot] =
        make_tensor<Halves>(batch, 2 * blocks, ceil_div(k, Scales::kBlockK), {4, 1, .25f});
    scales.view.rows /= 2, scales.view.column.stride /= 2, scales.view.batch.stride /= 2;
  }
}

template <class T, class Element>
Bound make_vector(int length, Element element) {
  std::vector<T> values(length);
  for (int i = 0; i < length; ++i) values[i] = element(i);
  Bound vector{{poisoned(length * sizeof(T))}, {{}, {1}, {}, length, 1}};
  require(cudaMemcpy(vector.datum.pointer, values.data(), length * sizeof(T), cudaMemcpyHostToDevice));
  return vector;
}

// Integers are positive.
template <class Access>
Bound make_input(int batch, int m, int n) {
  using T = typename Access::Element;
  constexpr bool kReal = kSame<Wide<T>, float>;
  if constexpr (Access::kInMemory) {
    constexpr Levels kReals{64, -32, 1.f / 16}, kBits{2, 0, 1}, kIntegers{7, 1, 1};
    return make_tensor<Access>(batch, m, Access::kPeriod ? Access::kPeriod : n,
                               kReal            ? kReals
                               : kSame<T, bool> ? kBits
                                                : kIntegers);
  } else if constexpr (kIsDrawn<Access>) {
    const Datum seed = make_vector<i64>(1, [](int) { return 0x123456789; }).datum;
    return {seed, {{i64(m) * n}, {n}, {1}, m, n}};
  } else {
    Bound scalar{};
    kReal ? void(scalar.datum.real = 1.5) : void(scalar.datum.integer = 1);
    return scalar;
  }
}

// Groups that grow in size. The second is empty, and a few rows or terms are in none.
inline Bound make_offsets(int groups, int length) {
  return make_vector<int>(groups, [&](int group) {
    const double share = (group == 1 ? 1 : group + 1.0) / groups;
    return static_cast<int>((length - length / 64) * share * (1 + share) / 2);
  });
}

// The even numbers, and then the odd ones.
template <class T>
Bound make_permutation(int length) {
  return make_vector<T>(length, [half = ceil_div(length, 2)](int i) { return i < half ? 2 * i : 2 * (i - half) + 1; });
}

template <class Access>
void make_row_index(Bound* inputs, int m) {
  if constexpr (kIndexed<Access>) {
    Bound& index = inputs[Access::kIndexInput] =
        make_permutation<typename Access::Index>(Access::kTokens ? Access::kTokens : m);
    if constexpr (Access::kTokens > 0) index.view.row.stride = !Access::kConsecutive;
  }
}

// The rows and columns of the product that one element of an output stands for.
template <class Access>
constexpr int kRowsPerElement = 1;
template <Combine How>
constexpr int kRowsPerElement<Partials<How, Over::kRows>> = kGroupRows;
template <class Access>
constexpr int kColumnsPerElement = Access::kEvery;
template <Combine How>
constexpr int kColumnsPerElement<Partials<How, Over::kColumns>> = kGroupColumns;

template <class Access>
Bound make_output(int batch, int m, int n) {
  if constexpr (Access::kTokens > 0) {  // a cache with as many positions as tokens
    if (m % Access::kTokens || batch > 1) require("this kernel needs M to be a multiple of its number of tokens");
    const View view{{}, {n, Access::kTokens, i64(n) * Access::kTokens}, {1, Access::kWidth, Access::kWidth}, m, n};
    return {{poisoned(sizeof(typename Access::Element) * m * n)}, view};
  }
  if constexpr (Access::kHeadRows > 0) {
    if (m % Access::kHeadRows || batch > 1) require("this kernel needs M to be a multiple of its number of tokens");
    const Spot last = Access::spot(m - 1, n - 1, n);
    return make_tensor<Access>(1, last.row + 1, last.column + 1);
  }
  return make_tensor<Access>(batch, ceil_div(m, kRowsPerElement<Access>), ceil_div(n, kColumnsPerElement<Access>));
}

}  // namespace cutlass_backend::standalone
