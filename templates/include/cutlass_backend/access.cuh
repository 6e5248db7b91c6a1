// How an epilogue's tensors are indexed. What is known when the kernel is built is in the type; the rest in a View.
#pragma once

#include <cutlass_backend/abi.h>
#include <cutlass_backend/element.cuh>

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

template <class T, Step Batch, Step Row, Step Column, Align Alignment>
struct InMemory {
  using Element = T;
  static constexpr bool kInMemory = true;
  static constexpr Step kBatch = Batch, kRow = Row, kColumn = Column;
  static constexpr Align kAlign = Alignment;

  CB_DEVICE static T* address(const Bound& tensor, int batch, int row, int column) {
    return static_cast<T*>(tensor.datum.pointer) + offset_along<Batch>(tensor.view.batch, batch) +
           offset_along<Row>(tensor.view.row, row) + offset_along<Column>(tensor.view.column, column);
  }
  CB_DEVICE static Wide<T> load(const Bound& tensor, int batch, int row, int column) {
    return widen(*address(tensor, batch, row, column));
  }
};

// A matrix whose rows are not the product's. Input number `Input`, a vector of T, gives the row for each of those.
template <class Access, int Input, class T>
struct Indexed : Access {
  static constexpr int kIndexInput = Input;
  using Index = T;
};

template <class Access>
constexpr bool kIndexed = false;
template <class Access, int Input, class T>
constexpr bool kIndexed<Indexed<Access, Input, T>> = true;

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
