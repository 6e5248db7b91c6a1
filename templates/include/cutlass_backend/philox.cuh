// An input that is drawn and not loaded: dropout's mask, from Inductor's random numbers. See ir/philox.py.
#pragma once

#include <cutlass_backend/access.cuh>

namespace cutlass_backend {

CB_DEVICE unsigned philox_first_word(i64 seed, unsigned offset) {
  constexpr unsigned kFirst = 0xD2511F53u, kSecond = 0xCD9E8D57u;
  unsigned c0 = offset, c1 = 0, c2 = 0, c3 = 0, k0 = seed, k1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const unsigned high0 = __umulhi(c0, kFirst), low0 = c0 * kFirst, high2 = __umulhi(c2, kSecond), low2 = c2 * kSecond;
    c0 = high2 ^ c1 ^ k0, c1 = low2, c2 = high0 ^ c3 ^ k1, c3 = low0;
  }
  return c0;
}

// The mask is false for the `Dropped` lowest words, and for as many of the highest. Its pointer is to the seed, and its
// strides give each element's offset.
template <unsigned Dropped>
struct Drawn {
  using Element = bool;
  static constexpr bool kInMemory = false;
  static constexpr Step kBatch = Step::kStrided, kRow = Step::kStrided, kColumn = Step::kStrided;
  static constexpr Align kAlign = Align::kElement;

  CB_DEVICE static i64 seed(const Bound& mask) { return *static_cast<const i64*>(mask.datum.pointer); }

  CB_DEVICE static unsigned offset(const View& view, unsigned batch, unsigned row, unsigned column) {
    return batch * unsigned(view.batch.stride) + row * unsigned(view.row.stride) +
           column * unsigned(view.column.stride);
  }
  CB_DEVICE static bool draw(i64 seed, unsigned offset) {
    return Dropped < 1u << 31 && philox_first_word(seed, offset) - Dropped <= ~0u - 2 * Dropped;
  }
  CB_DEVICE static bool load(const Bound& mask, int batch, int row, int column) {
    return draw(seed(mask), offset(mask.view, batch, row, column));
  }
};

template <class Access>
constexpr bool kIsDrawn = false;
template <unsigned Dropped>
constexpr bool kIsDrawn<Drawn<Dropped>> = true;

}  // namespace cutlass_backend
