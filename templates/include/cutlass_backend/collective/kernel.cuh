// A stock CUTLASS 3.x SM90 GEMM around our EVT, and the host code that launches it.
#pragma once

#define CUTLASS_ENABLE_GDC_FOR_SM90 1  // without it the kernel would not wait for the one before it

// clang-format off: the kernel header relies on the builders
#include <cutlass_backend/collective/tree.cuh>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on
#include <cutlass_backend/host/driver.h>
#include <cutlass_backend/host/memo.h>

#include <cutlass_backend/math.cuh>

namespace cutlass_backend::collective {

template <class Config, class Functor>
class Kernel {
  template <int N>
  using Int = cute::Int<N>;
  using Tile = cute::Shape<Int<Config::kTileM>, Int<Config::kTileN>, Int<64>>;
  using Cluster = cute::Shape<Int<Config::kClusterM>, Int<Config::kClusterN>, Int<1>>;
  using MainloopSchedule = Select<Config::kPingPong, cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                                  cutlass::gemm::KernelTmaWarpSpecializedPingpong>;
  using EpilogueSchedule = Select<Config::kPingPong, cutlass::epilogue::TmaWarpSpecializedCooperative,
                                  cutlass::epilogue::TmaWarpSpecialized>;
  using EpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;
  using ColumnMajor = cutlass::layout::ColumnMajor;

  using AB = Native<typename Config::Element>;
  using C = Native<typename Config::Source>;
  using D = Native<typename Functor::Outputs::template At<Config::kMainOutput>::Element>;
  using Visitors = Tree<Config, Functor, builder::EpilogueDescriptor<Tile, EpilogueTile, C, D, EpilogueSchedule>>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, EpilogueTile, float, float, C, RowMajor, 8, D,
      RowMajor, 8, EpilogueSchedule, typename Visitors::Node>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, AB, Select<Config::kAKMajor, ColumnMajor, RowMajor>, 8, AB,
      Select<Config::kBKMajor, RowMajor, ColumnMajor>, 8, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      MainloopSchedule>::CollectiveOp;
  using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                                    cutlass::gemm::PersistentScheduler>;

 public:
  using Arguments = typename Gemm::Params;
  static constexpr int kThreads = Gemm::MaxThreadsPerBlock;
  static_assert(Gemm::SharedStorageSize <= 227 * 1024 && sizeof(Arguments) <= 32764);

  CB_DEVICE static void run(const Arguments& arguments) {
    extern __shared__ __align__(1024) char shared[];
    Gemm{}(arguments, shared);
  }

  const char* open(const void* symbol, int device) {
    CB_TRY(open_context(device, &context_));
    const auto scope = ContextScope::primary(context_);
    if (const cudaError_t error = cudaGetFuncBySymbol(&function_, symbol)) return cudaGetErrorString(error);
    return allow_shared_memory(function_, Gemm::SharedStorageSize);
  }

  const char* launch(const Call& call, const Data& data) const {
    const auto scope = ContextScope::on_device(context_);
    Arguments* arguments;
    CB_TRY(Memo<Arguments>::find(this, call, data, arguments, [&](Arguments& out) -> const char* {
      out = Gemm::to_underlying_arguments(describe(call, data), nullptr);
      return nullptr;
    }));
    const dim3 grid = Gemm::get_grid_shape(*arguments);
    return launch_function(function_, {grid.x, grid.y, grid.z}, {Config::kClusterM, Config::kClusterN}, kThreads,
                           Gemm::SharedStorageSize, true, data.stream, arguments);
  }

 private:
  template <class Stride, bool KMajor>
  static Stride operand_stride(const View& view) {
    if constexpr (KMajor) {
      return {view.row.stride, cute::_1{}, view.batch.stride};
    } else {
      return {cute::_1{}, view.column.stride, view.batch.stride};
    }
  }

  static typename Gemm::Arguments describe(const Call& call, const Data& data) {
    Bound tensors[kMaxTensors];
    for (int i = 0; i < call.tensors; ++i) tensors[i] = {data.tensors[i], call.views[i]};
    const Bound &a = tensors[kA], &b = tensors[kB], *inputs = tensors + kOperands;
    const Bound* outputs = inputs + Functor::Inputs::kSize;
    const Work& work = call.work;

    typename Gemm::Arguments result{};
    result.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    result.problem_shape = {work.m, work.n, work.k, work.batch};
    result.mainloop.ptr_A = static_cast<const AB*>(a.datum.pointer);
    result.mainloop.dA = operand_stride<typename Mainloop::StrideA, Config::kAKMajor>(a.view);
    result.mainloop.ptr_B = static_cast<const AB*>(b.datum.pointer);
    result.mainloop.dB = operand_stride<typename Mainloop::StrideB, Config::kBKMajor>(b.view);
    result.epilogue.thread = Visitors::arguments(inputs, outputs);
    result.epilogue.ptr_D = static_cast<D*>(outputs[Config::kMainOutput].datum.pointer);
    result.epilogue.dD = row_major(outputs[Config::kMainOutput].view);
    if constexpr (Config::kSourceInput >= 0) {
      result.epilogue.ptr_C = static_cast<const C*>(inputs[Config::kSourceInput].datum.pointer);
      result.epilogue.dC = row_major(inputs[Config::kSourceInput].view);
    }
    result.hw_info.sm_count = call.sm_count;
    result.scheduler.max_swizzle_size = work.swizzle;
    using Raster = decltype(result.scheduler.raster_order);
    result.scheduler.raster_order = work.along_n ? Raster::AlongN : Raster::AlongM;
    return result;
  }

  Context context_;
  CUfunction function_;
};

}  // namespace cutlass_backend::collective
