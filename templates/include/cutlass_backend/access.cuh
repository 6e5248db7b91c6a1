// How an epilogue's tensors are indexed. What is known when the kernel is built is in the type; the rest in a View.
#pragma once

#include <cutlass_backend/routing.cuh>

namespace cutlass_backend {

// How an index moves along one axis: not at all, by one element, by a stride, or by two strides (see Axis).
enum class Step { kNone, kUnit, kStrided, kSplit };

// What lies on a 16-byte boundary: nothing, the start of every row, or its start and its end.
enum class Align { kElement, kStart, kWhole };

template <Step S>
CB_DEVICE i64 offset_along(const Axis& axis, int index) {
  if constexpr (S == Step::kSplit) {
    const unsigned period = axis.period, i = index;
    return i % period * axis.stride + i / period * axis.outer_stride;
  } else {
    return S == Step::kNone ? 0 : S == Step::kUnit ? index : index * axis.stride;
  }
}

struct Spot {
  int row, column;
};

template <class T, Step Batch, Step Row, Step Column, Align Alignment>
struct InMemory {
  using Element = T;
  static constexpr bool kInMemory = true;
  static constexpr Step kBatch = Batch, kRow = Row, kColumn = Column;
  static constexpr Align kAlign = Alignment;
  // For the kinds below.
  static constexpr int kPeriod = 0, kRunRows = 0, kEvery = 1, kHeadRows = 0, kHeadColumns = 0, kTokens = 0;

  // Where the tensor has an element of a product that is n columns wide.
  CB_ANYWHERE static Spot spot(int row, int column, int) { return {row, column}; }

  CB_DEVICE static T* address(const Bound& tensor, int batch, int row, int column) {
    return static_cast<T*>(tensor.datum.pointer) + offset_along<Batch>(tensor.view.batch, batch) +
           offset_along<Row>(tensor.view.row, row) + offset_along<Column>(tensor.view.column, column);
  }
  CB_DEVICE static Wide<T> load(const Bound& tensor, int batch, int row, int column) {
    return widen(*address(tensor, batch, row, column));
  }
};

// An input that has `Period` columns, and is the same for every head. A rotary embedding's tables are such.
template <class Access, int Period>
struct Repeated : Access {
  static constexpr int kPeriod = Period;

  CB_DEVICE static Spot spot(int row, int column, int) { return {row, static_cast<int>(column % unsigned(Period))}; }
  CB_DEVICE static auto address(const Bound& tensor, int batch, int row, int column) {
    return Access::address(tensor, batch, row, column % unsigned(Period));
  }
  CB_DEVICE static auto load(const Bound& tensor, int batch, int row, int column) {
    return widen(*address(tensor, batch, row, column));
  }
};

// An input whose rows are split, always with this period. TMA takes each run of rows for one matrix of a batch.
template <class Access, int Rows>
struct InRuns : Access {
  static constexpr int kRunRows = Rows;
};

// An output that keeps only the first of every `Every` columns.
template <class Access, int Every>
struct Thinned : Access {
  static constexpr int kEvery = Every;

  CB_ANYWHERE static Spot spot(int row, unsigned column, unsigned n) {
    return Access::spot(row, column / Every, n / Every);
  }
};

// An output in attention's layout. For each run of `Rows` rows, one head of `Columns` columns follows another.
template <class Access, int Rows, int Columns>
struct ByHead : Access {
  static constexpr int kHeadRows = Rows, kHeadColumns = Columns;

  CB_ANYWHERE static Spot spot(unsigned row, unsigned column, unsigned n) {
    const unsigned head = row / Rows * (n / Columns) + column / Columns;
    return {static_cast<int>(head * Rows + row % Rows), static_cast<int>(column % Columns)};
  }
};

// An output that has the first row of every run, then the second of every run, and so on.
template <class Access, int Rows, int Columns>
struct TokensFirst : ByHead<Access, Rows, Columns> {
  CB_ANYWHERE static Spot spot(unsigned row, unsigned column, unsigned) {
    return {static_cast<int>(row % Rows), static_cast<int>(row / Rows * Columns + column)};
  }
};

// A matrix whose rows are not the product's. Input number `Input`, a vector of T, gives the row for each of those.
template <class Access, int Input, class T>
struct Indexed : Access {
  static constexpr int kIndexInput = Input;
  using Index = T;

  CB_DEVICE static int row_for(const Bound& index, const Bound& matrix, int row) {
    return line_among(element_of<T>(index, row), matrix.view.rows);
  }
};

// A key-value cache. Its rows are each sequence's positions, and its columns each head's. The product has `Tokens` rows
// for each sequence. The index has a position for each of those, or if `Consecutive`, only the first.
template <class Access, int Input, class T, int Tokens, int Width, bool Consecutive>
struct Cached : Indexed<Access, Input, T> {
  static constexpr int kTokens = Tokens, kWidth = Width;
  static constexpr bool kConsecutive = Consecutive;

  CB_DEVICE static int row_for(const Bound& index, const Bound& cache, unsigned row) {
    const int token = row % Tokens, length = cache.view.row.period;
    const int position = line_among(element_of<T>(index, token) + Consecutive * token, length);
    if (position == kNowhere) __trap();  // the cache is full, where torch raises a device-side assertion
    return row / Tokens * length + position;
  }
};

template <class Access>
constexpr bool kIndexed = false;
template <class Access, int Input, class T>
constexpr bool kIndexed<Indexed<Access, Input, T>> = true;
template <class Access, int Input, class T, int Tokens, int Width, bool Consecutive>
constexpr bool kIndexed<Cached<Access, Input, T, Tokens, Width, Consecutive>> = true;

// A scalar whose value is an argument of the launch.
template <class T>
struct ByValue {
  using Element = T;
  static constexpr bool kInMemory = false;
  static constexpr Step kBatch = Step::kNone, kRow = Step::kNone, kColumn = Step::kNone;
  static constexpr Align kAlign = Align::kElement;

  CB_DEVICE static Wide<T> load(const Bound& scalar, int, int, int) {
    if constexpr (kSame<Wide<T>, float>) {
      return static_cast<float>(scalar.datum.real);
    } else {
      return static_cast<T>(scalar.datum.integer);
    }
  }
};

// One value for each column, such as a bias, in a form that can be read in wide pieces.
template <class Access>
constexpr bool kRowVector =
    Access::kRow == Step::kNone && Access::kColumn == Step::kUnit && Access::kAlign == Align::kWhole &&
    (kHalf<typename Access::Element> || kSame<typename Access::Element, float>);

}  // namespace cutlass_backend
