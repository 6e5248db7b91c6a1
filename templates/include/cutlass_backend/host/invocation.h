// One call of a fused GEMM from Inductor's C++ wrapper. It uses only torch's stable C interface.
// inductor/native/source.py defines kMaxSize, kMaxElements and kAlignment before it.
#pragma once

#include <cutlass_backend/host/embedded.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

namespace cutlass_backend {

inline int checked_size(long long size) {
  if (size < 1 || size > kMaxSize) fail("a packaged GEMM cannot have a size of " + std::to_string(size));
  return size;
}

inline void check_elements(long long elements) {
  if (elements > kMaxElements) fail("a packaged GEMM's output has too many elements");
}

inline Datum number(double value) {
  Datum datum;
  return datum.real = value, datum;
}

inline Datum number(long long value) {
  Datum datum;
  return datum.integer = value, datum;
}

class Invocation {
 public:
  using Sizes = std::initializer_list<int64_t>;

  // Loads the whole table: a later size may first be met while a CUDA graph is being captured, when nothing can be.
  template <size_t Rows>
  Invocation(const Row (&table)[Rows], double volume, AtenTensorHandle output)
      : device_type_(ask(aoti_torch_get_device_type, output)), device_(ask(aoti_torch_get_device_index, output)) {
    for (const Row& row : table) {
      const Embedded::Loaded& loaded = row.kernel->on(device_);
      if (!row_ && volume <= row.up_to) row_ = &row, loaded_ = &loaded;
    }
  }

  // The address of a tensor in the layout that the kernel was built for. One that lies otherwise is copied.
  Datum input(AtenTensorHandle tensor, int32_t dtype, Sizes shape, Sizes strides, bool aligned) {
    if (ask(aoti_torch_get_dtype, tensor) != dtype || ask(aoti_torch_get_device_type, tensor) != device_type_ ||
        ask(aoti_torch_get_device_index, tensor) != device_) {
      fail("a GEMM's input has another type or device than it was compiled for");
    }
    if (ask(aoti_torch_get_dim, tensor) != int64_t(shape.size()) ||
        !std::equal(shape.begin(), shape.end(), ask(aoti_torch_get_sizes, tensor))) {
      fail("a GEMM's input has a shape that it was not compiled for");
    }
    if (!has_strides(tensor, shape, strides)) {
      if (overlaps(shape, strides)) fail("a GEMM's input was compiled as an expanded view, and has other strides now");
      const AtenTensorHandle copy = allocate(dtype, shape, strides);
      AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
      tensor = copy;
    } else if (aligned && !is_aligned(ask(aoti_torch_get_data_ptr, tensor))) {
      tensor = temporaries_.emplace_back(ask(aoti_torch_clone_preserve_strides, tensor));
    }
    return {ask(aoti_torch_get_data_ptr, tensor)};
  }

  static Datum output(AtenTensorHandle tensor, long long offset) {
    void* address = ask(aoti_torch_get_data_ptr, tensor);
    if (!is_aligned(address)) fail("a GEMM's output is not aligned");
    return {static_cast<char*>(address) + offset};
  }

  // On the current stream, which in a package is the caller's. `carveout` SMs are left free.
  void launch(Call call, std::initializer_list<Datum> arguments, int carveout) {
    const Launcher& launcher = loaded_->launcher;
    call.work.swizzle = row_->swizzle, call.work.along_n = row_->along_n, call.work.splits = row_->splits;
    call.sm_count = std::max(loaded_->sm_count - carveout, launcher.manifest.cluster_size);
    Data data{};
    std::copy(arguments.begin(), arguments.end(), data.tensors);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &data.stream));
    if (const long long bytes = launcher.workspace_bytes(call)) {
      data.workspace = ask(aoti_torch_get_data_ptr, allocate(aoti_torch_dtype_uint8(), {bytes}, {1}));
    }
    if (const char* error = launcher.launch(call, data)) {
      fail(std::string(row_->kernel->name) + " could not be launched: " + error);
    }
  }

 private:
  template <class Answer>
  static Answer ask(AOTITorchError (*function)(AtenTensorHandle, Answer*), AtenTensorHandle tensor) {
    Answer answer;
    AOTI_TORCH_ERROR_CODE_CHECK(function(tensor, &answer));
    return answer;
  }

  static bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % kAlignment == 0; }

  // A dimension of size 1 may have any stride.
  static bool has_strides(AtenTensorHandle tensor, Sizes shape, Sizes strides) {
    const int64_t* found = ask(aoti_torch_get_strides, tensor);
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape.begin()[i] > 1 && found[i] != strides.begin()[i]) return false;
    }
    return true;
  }

  // False if each stride passes all that the smaller ones reach, so that no two elements share an address.
  static bool overlaps(Sizes shape, Sizes strides) {
    std::multimap<int64_t, int64_t> by_stride;
    for (size_t i = 0; i < shape.size(); ++i) by_stride.emplace(strides.begin()[i], shape.begin()[i]);
    int64_t reach = 0;
    for (const auto& [stride, size] : by_stride) {
      if (size > 1 && stride <= reach) return true;
      reach += (size - 1) * stride;
    }
    return false;
  }

  // It is freed after the launch. torch's allocator then keeps it from other streams until the kernel has run.
  AtenTensorHandle allocate(int32_t dtype, Sizes shape, Sizes strides) {
    AtenTensorHandle tensor;
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(shape.size(), shape.begin(), strides.begin(), dtype, device_type_, device_, &tensor));
    return temporaries_.emplace_back(tensor);
  }

  const int32_t device_type_, device_;
  const Row* row_ = nullptr;
  const Embedded::Loaded* loaded_ = nullptr;
  std::vector<torch::aot_inductor::RAIIAtenTensorHandle> temporaries_;
};

}  // namespace cutlass_backend
