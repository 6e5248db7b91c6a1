// Builds the epilogue visitor tree for a functor, and its arguments for a call:
//
//   SplitTree
//     Apply<Functor>(load of each input...)   evaluated once
//     store or reduction of each further output...
//     Pick<D>                                 the output that the collective itself stores
#pragma once

#include <cutlass_backend/collective/visitors.cuh>

namespace cutlass_backend::collective {

using RowMajor = cutlass::layout::RowMajor;
namespace builder = cutlass::epilogue::collective::detail;

inline cutlass::detail::TagToStrideC_t<RowMajor> row_major(const View& view) {
  return {view.row.stride, cute::_1{}, view.batch.stride};
}

// Each way to load or store names its EVT node, and makes that node's arguments from a tensor.

template <class Access>
struct SourceLoad {  // the collective's own C operand, whose buffers D can reuse
  using Node = fusion::Sm90SrcFetch<Native<typename Access::Element>>;
  static typename Node::Arguments arguments(const Bound&) { return {}; }
};

template <class Descriptor, class Access>
struct TmaLoad {
  using T = Native<typename Access::Element>;
  using Aux = builder::AuxLoadDescriptor<Descriptor, RowMajor, T>;
  using Node = fusion::Sm90AuxLoad<Aux::Stages, typename Aux::EpilogueTile, T, typename Aux::Stride,
                                   typename Aux::SmemLayoutAtom, typename Aux::CopyOpS2R, 16 / sizeof(T), false>;
  static typename Node::Arguments arguments(const Bound& tensor) {
    return {static_cast<const T*>(tensor.datum.pointer), T(0), row_major(tensor.view)};
  }
};

template <class Descriptor, class Access>
struct RowVectorLoad {
  using T = Native<typename Access::Element>;
  using Node = fusion::Sm90RowBroadcast<0, typename Descriptor::TileShape, T, float,
                                        cute::Stride<cute::_0, cute::_1, int64_t>, 16 / sizeof(T), false>;
  static typename Node::Arguments arguments(const Bound& tensor) {
    return {static_cast<const T*>(tensor.datum.pointer), T(0), {cute::_0{}, cute::_1{}, tensor.view.batch.stride}};
  }
};

template <class Descriptor, class Access, int Index>
struct TmaStore {
  using T = Native<typename Access::Element>;
  using Aux = builder::AuxStoreDescriptor<Descriptor, RowMajor, T>;
  using Store = fusion::Sm90AuxStore<Aux::Stages, typename Aux::EpilogueTile, T,
                                     cutlass::FloatRoundStyle::round_to_nearest, typename Aux::Stride,
                                     typename Aux::SmemLayoutAtom, typename Aux::CopyOpR2S, 16 / sizeof(T), false>;
  using Node = fusion::Sm90EVT<Store, Stateless<Pick<Index, T>>>;
  static typename Node::Arguments arguments(const Bound& tensor) {
    return {{}, {static_cast<T*>(tensor.datum.pointer), row_major(tensor.view)}};
  }
};

template <class Operation>
struct DirectMove {
  using Node = Direct<Operation::template Visit>;
  static Bound arguments(const Bound& tensor) { return tensor; }
};

template <class Config, class Functor, class Descriptor, class = typename Functor::Inputs::Positions,
          class = UpTo<Functor::Outputs::kSize - 1>>
class Tree;

template <class Config, class Functor, class Descriptor, int... I, int... O>
class Tree<Config, Functor, Descriptor, Indices<I...>, Indices<O...>> {
  template <int Index, class Access = typename Functor::Inputs::template At<Index>>
  using Load = Select<Index == Config::kSourceInput                          ? 0
                      : (Config::kTmaInputs >> Index & 1)                    ? 1
                      : kRowVector<Access> && Access::kBatch != Step::kSplit ? 2
                                                                             : 3,
                      SourceLoad<Access>, TmaLoad<Descriptor, Access>, RowVectorLoad<Descriptor, Access>,
                      DirectMove<Gather<Access>>>;

  template <int Index, class Access = typename Functor::Outputs::template At<Index>>
  using Store = Select<kReduces<Access> ? 2 : (Config::kTmaOutputs >> Index & 1), DirectMove<Scatter<Access, Index>>,
                       TmaStore<Descriptor, Access, Index>, DirectMove<Reduce<Access, Index>>>;

  // The outputs other than D, in order.
  template <int Nth>
  static constexpr int kFurther = Nth + (Nth >= Config::kMainOutput);

  using D = Native<typename Functor::Outputs::template At<Config::kMainOutput>::Element>;
  using Compute = fusion::Sm90EVT<Stateless<Apply<Functor>>, typename Load<I>::Node...>;

 public:
  using Node = fusion::Sm90SplitTreeVisitor<Compute, Stateless<Pick<Config::kMainOutput, D>>,
                                            typename Store<kFurther<O>>::Node...>;

  static typename Node::Arguments arguments(const Bound* inputs, const Bound* outputs) {
    return {typename Compute::Arguments{Load<I>::arguments(inputs[I])..., {}},
            Store<kFurther<O>>::arguments(outputs[kFurther<O>])...,
            {}};
  }
};

}  // namespace cutlass_backend::collective
