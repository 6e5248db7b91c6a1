// Chooses CUTLASS 2.x's main loop and accumulator exchange for a Config.
#pragma once

#include <cutlass_backend/sm80/arch.cuh>
#include <cutlass_backend/native.cuh>
#include <cutlass_backend/run.cuh>

namespace cutlass_backend::sm80 {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
namespace threadblock = cutlass::epilogue::threadblock;

// Three stages or more are filled by cp.async. Two are filled through registers, which Turing can do too, and which
// takes any alignment. CUTLASS rounds fp32 to TF32, and casts an int8 A to B's type, after reading shared memory.
template <class Config>
struct Mainloop {
  using A = Native<typename Config::A>;
  using B = Native<typename Config::B>;
  using Accumulator = Select<kSame<B, i8>, float, int>;
  using Operator = Select<kSame<B, i8> ? 2 : kSame<A, i8>, cutlass::arch::OpMultiplyAdd,
                          cutlass::arch::OpMultiplyAddMixedInputUpcast, cutlass::arch::OpMultiplyAddSaturate>;
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      A, Select<Config::kAKMajor, ColumnMajor, RowMajor>, Config::kAAlignment / sizeof(A), B,
      Select<Config::kBKMajor, RowMajor, ColumnMajor>, Config::kBAlignment / sizeof(B), Accumulator, RowMajor,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<Config::kTileM, Config::kTileN, Config::kTileK>,
      GemmShape<Config::kWarpM, Config::kWarpN, Config::kTileK>, GemmShape<16, 8, Config::kInstructionK>,
      Config::kStages, Operator>::ThreadblockMma;
};

// Passes the accumulators through shared memory, in steps, after which each thread holds runs of neighbours in a row.
// It is DefaultEpilogueTensorOp's choice for 16-bit outputs, without the many headers that come with that.
template <class Mma>
struct Exchange {
  static constexpr int kElementsPerAccess = kRun, kPartitionsK = 1, kFragmentsPerIteration = 1;

  using Shape = typename Mma::Shape;
  using WarpMmaOperator = typename Mma::Operator;
  using Warp = typename WarpMmaOperator::Shape;
  using Instruction = typename WarpMmaOperator::Policy::Operator;
  using Accumulator = typename Instruction::ElementC;
  using ThreadMap = typename threadblock::DefaultThreadMapTensorOp<Shape, Warp, kPartitionsK, cutlass::half_t,
                                                                   kElementsPerAccess>::Type;

  using AccumulatorFragmentIterator =
      cutlass::epilogue::warp::FragmentIteratorTensorOp<Warp, typename Instruction::Shape, Accumulator,
                                                        typename Instruction::FragmentC, RowMajor>;
  using WarpTileIterator =
      cutlass::epilogue::warp::TileIteratorTensorOpMixed<Warp, typename Instruction::Shape, Accumulator, 32, 16, 8, 8>;
  using SharedLoadIterator =
      threadblock::SharedLoadIteratorMixed<typename ThreadMap::CompactedThreadMap, Accumulator, 32, 16, 8, 8>;
  using Padding = cutlass::MatrixShape<0, 8>;

  struct OutputTileIterator {
    static constexpr int kIterations = ThreadMap::Count::kTile;
  };
};

}  // namespace cutlass_backend::sm80
