// All that `sm80` takes from CUTLASS 2.x.
#pragma once

// clang-format off: the later headers rely on the earlier ones
#include <cutlass/gemm/threadblock/default_mma.h>
#include <cutlass/epilogue/warp/fragment_iterator_tensor_op.h>
#include <cutlass/epilogue/warp/tile_iterator_tensor_op_mixed.h>
#include <cutlass/epilogue/threadblock/default_thread_map_tensor_op.h>
#include <cutlass/epilogue/threadblock/shared_load_iterator_mixed.h>
#include <cutlass/epilogue/threadblock/epilogue_base_streamk.h>
#include <cutlass/epilogue/threadblock/epilogue_with_visitor_callbacks.h>
// clang-format on
