// Launches any kernel that comes with a Manifest.
#pragma once

#include <cutlass_backend/host/driver.h>
#include <cutlass_backend/host/memo.h>
#include <cutlass_backend/manifest.cuh>

namespace cutlass_backend {

struct Launcher {
  CUcontext context;
  CUfunction function;
  Manifest manifest;

  // The driver copies only as many slots as the kernel declares.
  using Arguments = Params<kMaxTensors>;

  const char* launch(const Call& call, const Data& data) const {
    const ContextScope scope(context);
    Arguments* arguments;
    CB_TRY(Memo<Arguments>::find(this, call, data, arguments, [&](Arguments& out) { return fill(call, data, out); }));

    const auto tiles = [](long long size, int tile) { return (size + tile - 1) / tile; };
    const Work& work = call.work;
    const long long wanted = tiles(work.m, manifest.cluster_m) * tiles(work.n, manifest.cluster_n) * work.batch;
    const long long resident = call.sm_count * manifest.blocks_per_sm / manifest.cluster_size;
    const unsigned cluster = manifest.cluster_size, blocks = (wanted < resident ? wanted : resident) * cluster;
    return launch_function(function, {blocks, 1, 1}, {cluster, 1}, manifest.threads, manifest.shared_bytes, data.stream,
                           arguments);
  }

 private:
  const char* fill(const Call& call, const Data& data, Arguments& arguments) const {
    const Work& work = arguments.work = call.work;
    for (int i = 0; i < call.tensors; ++i) {
      const Bound tensor{data.tensors[i], call.views[i]};
      if (manifest.boxes[i].element_bytes == 0) {
        arguments.slots[i].bound = tensor;
      } else {
        const int rows = i == 1 ? work.n : work.m, columns = i < kOperands ? work.k : work.n;
        CB_TRY(encode(arguments.slots[i], manifest.boxes[i], tensor, work.batch, rows, columns));
      }
    }
    return nullptr;
  }

  // TMA only moves bytes and fills with zeros here, so elements are described by their size alone.
  static const char* encode(Slot& slot, const Box& box, const Bound& tensor, int batch, int rows, int columns) {
    const cuuint64_t bytes = box.element_bytes;
    const View& view = tensor.view;
    const bool flip = box.column_major;
    const cuuint64_t extents[] = {cuuint64_t(flip ? rows : columns), cuuint64_t(flip ? columns : rows),
                                  cuuint64_t(batch)};
    const cuuint64_t pitches[] = {(flip ? view.column : view.row).stride * bytes, view.batch.stride * bytes};
    const cuuint32_t sides[] = {cuuint32_t(flip ? box.rows : box.columns), cuuint32_t(flip ? box.columns : box.rows),
                                1};
    const cuuint32_t steps[] = {1, 1, 1};
    const auto type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                      : bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    const cuuint64_t line = sides[0] * bytes;
    const auto swizzle = line == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                         : line == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                      : CU_TENSOR_MAP_SWIZZLE_NONE;
    return message(CB_DRIVER(cuTensorMapEncodeTiled)(
        reinterpret_cast<CUtensorMap*>(&slot), type, 3, tensor.datum.pointer, extents, pitches, sides, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  }
};

}  // namespace cutlass_backend
