// A chunk of the output as one warp holds it in registers, and as TMA wants it in shared memory.
#pragma once

#include <cutlass_backend/element.cuh>
#include <cutlass_backend/lean/arch.cuh>
#include <cutlass_backend/lean/geometry.cuh>
#include <cutlass_backend/manifest.cuh>
#include <cutlass_backend/reduction.cuh>

namespace cutlass_backend::lean {

// One warp's share of a tile.
template <class G>
struct Strip {
  Origin origin;
  int lane;
  int m, n;            // where the output ends, or the group does
  const Slot* inputs;  // of the epilogue

  CB_DEVICE static constexpr int slab_of(int chunk) { return chunk % G::kSlabs; }
  CB_DEVICE static constexpr int column_of(int chunk) { return chunk / G::kSlabs * G::kChunkN; }
  CB_DEVICE static constexpr int chunk_at(int slab, int column) { return column / G::kChunkN * G::kSlabs + slab; }

  CB_DEVICE Origin locate(int chunk) const {
    return {origin.part, origin.batch, origin.row + slab_of(chunk) * kSlabM, origin.column + column_of(chunk)};
  }

  // The row of an Indexed tensor that goes with a row of a slab, or kNowhere.
  template <class Access>
  CB_DEVICE int indexed_row(const Slot& tensor, int slab, int row_in_slab) const {
    const int row = origin.row + slab * kSlabM + row_in_slab;
    if (row >= m) return kNowhere;
    return Access::row_for(inputs[Access::kIndexInput].bound, tensor.bound, row);
  }
};

template <class G, class T>
using Fragment = Values<Wide<T>, G::kChunkValues>;

// Lines are swizzled over their whole width, which avoids bank conflicts.
template <int LineBytes>
CB_DEVICE char* swizzled(char* buffer, int line, int byte) {
  const int twist = line * LineBytes / 128 % (LineBytes / 16);
  return buffer + line * LineBytes + (byte ^ twist * 16);
}

// A chunk of T in shared memory. If `Every` is 2, it has only the even columns.
template <class G, class T, int Every = 1>
struct Staging {
  static constexpr int kColumns = G::kChunkN / Every, kRowBytes = kColumns * sizeof(T);
  static constexpr int kBytes = kChunkM * kRowBytes;
  static_assert(kRowBytes >= 16 && kRowBytes <= 128 && Every <= 2);

  CB_ANYWHERE static constexpr Box box() { return {sizeof(T), kChunkM, kColumns, false}; }

  CB_DEVICE static Fragment<G, T> read(char* buffer, int lane) {
    Fragment<G, T> values;
#pragma unroll
    for (int block = 0; block < G::kChunkN / 16; ++block) {
      Wide<T>* v = &values[8 * block];
      if constexpr (kHalf<T>) {
        uint32_t words[4];
        cute::SM75_U32x4_LDSM_N::copy(matrix_row(buffer, block, lane), words[0], words[1], words[2], words[3]);
#pragma unroll
        for (int i = 0; i < 4; ++i) unpack<T>(words[i], v[2 * i], v[2 * i + 1]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Vector<T, 2> both = pair(buffer, 4 * block + i, lane);
          v[2 * i] = widen(both.elements[0]), v[2 * i + 1] = widen(both.elements[1]);
        }
      }
    }
    return values;
  }

  CB_DEVICE static void write(char* buffer, int lane, const Fragment<G, T>& values) {
#pragma unroll
    for (int block = 0; block < G::kChunkN / 16; ++block) {
      const Wide<T>* v = &values[8 * block];
      if constexpr (Every == 2) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          char* even = address(buffer, pair_row(i, lane), pair_column(4 * block + i, lane) / 2);
          *reinterpret_cast<T*>(even) = narrow<T>(v[2 * i]);
        }
      } else if constexpr (kHalf<T>) {
        cute::SM90_U32x4_STSM_N::copy(pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]),
                                      pack<T>(v[6], v[7]), matrix_row(buffer, block, lane));
      } else if constexpr (kFp8<T>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          reinterpret_cast<unsigned short&>(pair(buffer, 4 * block + i, lane)) = pack<T>(v[2 * i], v[2 * i + 1]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) pair(buffer, 4 * block + i, lane) = {{v[2 * i], v[2 * i + 1]}};
      }
    }
  }

  CB_DEVICE static char* address(char* buffer, int row, int column) {
    return swizzled<kRowBytes>(buffer, row, column * sizeof(T));
  }

 private:
  // The eight elements whose address this lane gives to ldmatrix or stmatrix, for a block of 16 columns.
  CB_DEVICE static cute::uint128_t& matrix_row(char* buffer, int block, int lane) {
    return *reinterpret_cast<cute::uint128_t*>(address(buffer, lane % 16, block * 16 + lane / 16 * 8));
  }
  CB_DEVICE static Vector<T, 2>& pair(char* buffer, int index, int lane) {
    return *reinterpret_cast<Vector<T, 2>*>(address(buffer, pair_row(index, lane), pair_column(index, lane)));
  }
};

// The same for a column-major tensor. A line of the buffer is one column.
template <class G, class T>
struct ColumnStaging {
  static constexpr int kLineBytes = kChunkM * sizeof(T), kBytes = G::kChunkN * kLineBytes;

  CB_ANYWHERE static constexpr Box box() { return {sizeof(T), kChunkM, G::kChunkN, true}; }

  CB_DEVICE static void write(char* buffer, int lane, const Fragment<G, T>& values) {
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      const int row = pair_row(i / 2, lane), column = pair_column(i / 2, lane) + i % 2;
      *reinterpret_cast<T*>(swizzled<kLineBytes>(buffer, column, row * sizeof(T))) = narrow<T>(values[i]);
    }
  }
};

}  // namespace cutlass_backend::lean
