// Launches any kernel that comes with a Manifest.
#pragma once

#include <cutlass_backend/host/division.h>
#include <cutlass_backend/host/driver.h>
#include <cutlass_backend/host/memo.h>
#include <cutlass_backend/manifest.cuh>

namespace cutlass_backend {

struct Launcher {
  Context context;
  CUfunction function;
  Manifest manifest;

  struct Prepared {
    Params<kMaxTensors> arguments;  // the driver copies only as many slots as the kernel declares
    unsigned blocks;
    long long workspace_bytes;
  };

  const char* open(const void* cubin, const char* name, int device) {
    CB_TRY(open_context(device, &context));
    const auto scope = ContextScope::primary(context);
    CUmodule module;
    CUdeviceptr exported;
    CB_TRY(CB_DRIVER(cuModuleLoadData)(&module, cubin));
    CB_TRY(CB_DRIVER(cuModuleGetFunction)(&function, module, name));
    CB_TRY(CB_DRIVER(cuModuleGetGlobal)(&exported, nullptr, module, "cutlass_backend_manifest"));
    CB_TRY(CB_DRIVER(cuMemcpyDtoH)(&manifest, exported, sizeof(Manifest)));
    return allow_shared_memory(function, manifest.shared_bytes);
  }

  long long workspace_bytes(const Call& call) const { return Divider(manifest, call).workspace_bytes(); }

  const char* launch(const Call& call, const Data& data) const {
    const auto scope = ContextScope::on_device(context);
    Prepared* prepared;
    CB_TRY(Memo<Prepared>::find(this, call, data, prepared, [&](Prepared& out) { return prepare(call, data, out); }));
    prepared->arguments.workspace = data.workspace;
    if (manifest.row_width) CB_TRY(open_exchange(*prepared, call, data));
    return launch_function(function, {prepared->blocks, 1, 1}, {unsigned(manifest.cluster_size), 1}, manifest.threads,
                           manifest.shared_bytes, manifest.waits, data.stream, &prepared->arguments);
  }

 private:
  // With too few SMs, the first tiles of a row would wait for ever for the others. Each stream may have other SMs.
  const char* open_exchange(const Prepared& prepared, const Call& call, const Data& data) const {
    const auto stream = static_cast<CUstream>(data.stream);
    unsigned sms = call.sm_count;
    CB_TRY(limit_to_green_context(stream, &sms));
    if (prepared.arguments.division.columns * manifest.cluster_size > sms) {
      return "too few SMs are left to reduce whole rows";
    }
    return message(
        CB_DRIVER(cuMemsetD32Async)(CUdeviceptr(data.workspace), kNotYet, prepared.workspace_bytes / 4, stream));
  }

  const char* prepare(const Call& call, const Data& data, Prepared& prepared) const {
    if (manifest.row_width && call.work.n != manifest.row_width) return "this kernel reduces rows of another width";
    const Divider divider(manifest, call);
    prepared.blocks = divider.clusters * manifest.cluster_size;
    prepared.workspace_bytes = divider.workspace_bytes();
    prepared.arguments.work = call.work;
    if (manifest.row_width) prepared.arguments.work.swizzle = prepared.arguments.work.along_n = 1;  // row by row
    prepared.arguments.division = divider.division;
    for (int i = 0; i < call.tensors; ++i) {
      const Bound tensor{data.tensors[i], call.views[i]};
      if (i < kOperands) prepared.arguments.operands[i] = {tensor.datum.pointer, tensor.view.row.stride};
      if (manifest.boxes[i].element_bytes == 0) {
        prepared.arguments.slots[i].bound = tensor;
      } else {
        CB_TRY(encode(prepared.arguments.slots[i], manifest.boxes[i], tensor, call.work.batch));
      }
    }
    return nullptr;
  }

  // But for TF32, TMA only moves bytes and fills with zeros here, so elements are described by their size alone.
  static const char* encode(Slot& slot, const Box& box, const Bound& tensor, int batch) {
    const cuuint64_t bytes = box.element_bytes;
    const View& view = tensor.view;
    const bool flip = box.column_major;
    cuuint64_t extents[] = {cuuint64_t(flip ? view.rows : view.columns), cuuint64_t(flip ? view.columns : view.rows),
                            cuuint64_t(batch)};
    cuuint64_t pitches[] = {(flip ? view.column : view.row).stride * bytes, view.batch.stride * bytes};
    const int rows = box.trims && view.rows < box.rows ? view.rows : box.rows;
    const cuuint32_t sides[] = {cuuint32_t(flip ? rows : box.columns), cuuint32_t(flip ? box.columns : rows), 1};
    const cuuint32_t steps[] = {1, 1, 1};
    cuuint64_t address = tensor.datum.integer;
    if (const Axis& split = view.row; split.period) {  // see InRuns
      extents[1] = split.period, extents[2] = view.rows / split.period, pitches[1] = split.outer_stride * bytes;
    }
    if (box.window != Window::kNone) {
      const bool until = box.window == Window::kUntil;
      extents[2] = extents[1] + until, extents[1] = sides[1], pitches[1] = pitches[0];
      if (until) address -= sides[1] * pitches[0];
    }
    const auto type = box.tf32     ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                      : bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                      : bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    const cuuint64_t line = sides[0] * bytes;
    const auto swizzle = line == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : line == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                         : line == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                      : CU_TENSOR_MAP_SWIZZLE_NONE;
    return message(CB_DRIVER(cuTensorMapEncodeTiled)(
        reinterpret_cast<CUtensorMap*>(&slot), type, 3, reinterpret_cast<void*>(address), extents, pitches, sides,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  }
};

}  // namespace cutlass_backend
