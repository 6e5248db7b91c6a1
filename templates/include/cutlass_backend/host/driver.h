// The CUDA driver, found at run time so that everything can be built on a machine that has none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

// Host functions return null, or a message that lives for ever.
#define CB_TRY(expression)                                                        \
  do {                                                                            \
    if (const char* error = ::cutlass_backend::message(expression)) return error; \
  } while (false)

#define CB_EXPORT extern "C" __attribute__((visibility("default")))

// cuda.h renames some functions by macro, so the name is expanded before it is quoted.
#define CB_QUOTE(name) #name
#define CB_DRIVER(name)                                                                             \
  ([] {                                                                                             \
    static const auto function =                                                                    \
        reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), CB_QUOTE(name))); \
    return function;                                                                                \
  }())

namespace cutlass_backend {

inline const char* message(const char* error) { return error; }

inline const char* message(CUresult result) {
  if (result == CUDA_SUCCESS) return nullptr;
  const char* text = "unknown CUDA error";
  CB_DRIVER(cuGetErrorString)(result, &text);
  return text;
}

// A device and its primary context, which is the one that torch uses.
struct Context {
  CUdevice device;
  CUcontext primary;
};

inline const char* open_context(int ordinal, Context* context) {
  if (!CB_DRIVER(cuInit)) return "no CUDA driver was found";
  CB_TRY(CB_DRIVER(cuInit)(0));
  CB_TRY(CB_DRIVER(cuDeviceGet)(&context->device, ordinal));
  return message(CB_DRIVER(cuDevicePrimaryCtxRetain)(&context->primary, context->device));
}

// Makes a device's primary context current for a scope. The caller's thread may be on another device, or on none yet.
class ContextScope {
 public:
  // For loading a kernel, which must outlive any other context.
  static ContextScope primary(const Context& context) { return ContextScope(context.primary); }

  // For a launch. A green context of the same device stays current, so that the kernel keeps to that context's SMs.
  static ContextScope on_device(const Context& context) {
    CUcontext current = nullptr;
    CUdevice device = -1;
    CB_DRIVER(cuCtxGetCurrent)(&current);
    if (current && current != context.primary) CB_DRIVER(cuCtxGetDevice)(&device);
    return ContextScope(current == context.primary || device == context.device ? nullptr : context.primary);
  }

  ~ContextScope() {
    CUcontext popped;
    if (pushed_) CB_DRIVER(cuCtxPopCurrent)(&popped);
  }
  ContextScope(const ContextScope&) = delete;

 private:
  explicit ContextScope(CUcontext pushed) : pushed_(pushed && CB_DRIVER(cuCtxPushCurrent)(pushed) == CUDA_SUCCESS) {}

  const bool pushed_;
};

// With `overlap`, which is programmatic dependent launch, `function` must itself wait for the kernel before it.
inline const char* launch_function(CUfunction function, const unsigned (&grid)[3], const unsigned (&cluster)[2],
                                   unsigned threads, unsigned shared_bytes, bool overlap, void* stream, void* params) {
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (overlap) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster[0] * cluster[1] > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster[0], cluster[1], 1};
  }
  const CUlaunchConfig config{grid[0],    grid[1], grid[2], threads, 1, 1, shared_bytes, static_cast<CUstream>(stream),
                              attributes, count};
  return message(CB_DRIVER(cuLaunchKernelEx)(&config, function, &params, nullptr));
}

inline const char* limit_to_green_context(CUstream stream, unsigned* sms) {
  CUgreenCtx green;
  CUdevResource resource{};
  CB_TRY(CB_DRIVER(cuStreamGetGreenCtx)(stream, &green));
  if (!green) return nullptr;
  CB_TRY(CB_DRIVER(cuGreenCtxGetDevResource)(green, &resource, CU_DEV_RESOURCE_TYPE_SM));
  if (resource.sm.smCount < *sms) *sms = resource.sm.smCount;
  return nullptr;
}

inline const char* allow_shared_memory(CUfunction function, int bytes) {
  return message(CB_DRIVER(cuFuncSetAttribute)(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes));
}

}  // namespace cutlass_backend
