// Stands in for the calls that the launcher makes to the CUDA driver. A module's image is the path of a library.
#include <cuda.h>
#include <dlfcn.h>

#include "machine.h"

using namespace emulator;

struct CUfunc_st {
  void* entry;
  size_t parameter_bytes;
  unsigned most_shared_bytes = 48 * 1024;
};

extern "C" void* __real_dlopen(const char* path, int flags);

static CUresult refuse(const char* why) { return fault = why, CUDA_ERROR_INVALID_VALUE; }

#define REQUIRE(condition) \
  if (!(condition)) return refuse((std::string(__func__) + " needs " #condition).c_str())

extern "C" {

// The linker sends the launcher's dlopen of the driver here, and it gets this library.
void* __wrap_dlopen(const char*, int flags) {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(refuse), &info);
  return __real_dlopen(info.dli_fname, flags);
}

void emulator_prepare(const Tensor* first, int count, uint64_t seed) {
  tensors.assign(first, first + count), random_state = seed;
}

// There is one device, and it needs no context.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = nullptr, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = nullptr, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = fault.c_str(), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return memcpy(to, (void*)from, bytes), CUDA_SUCCESS; }

CUresult cuStreamGetGreenCtx(CUstream, CUgreenCtx* green) { return *green = nullptr, CUDA_SUCCESS; }

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream) {
  REQUIRE(is_global((void*)to, 4 * count, true));
  return std::fill_n((unsigned*)to, count, word), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  *module = static_cast<CUmodule>(__real_dlopen(static_cast<const char*>(path), RTLD_NOW));
  return *module ? CUDA_SUCCESS : refuse(dlerror());
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t*, CUmodule module, const char* name) {
  *address = CUdeviceptr(dlsym(module, name));
  return *address ? CUDA_SUCCESS : refuse(dlerror());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = new CUfunc_st{dlsym(module, name), *static_cast<size_t*>(dlsym(module, "parameter_bytes"))};
  REQUIRE((*function)->entry);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 * 1024);
  return function->most_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  unsigned cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = config->attrs[i].value.clusterDim.x;
  }
  REQUIRE(config->gridDimX > 0 && config->gridDimX % cluster == 0 && config->blockDimX <= 1024);
  REQUIRE(config->sharedMemBytes <= function->most_shared_bytes);
  // The rest are limits of the emulator.
  REQUIRE(cluster <= 2 && config->gridDimY * config->gridDimZ == 1 && config->blockDimX % 32 == 0);
  launch = {.kernel = reinterpret_cast<void (*)(const void*)>(function->entry),
            .parameters = static_cast<const char*>(parameters[0]),
            .parameter_bytes = function->parameter_bytes,
            .blocks = config->gridDimX,
            .cluster_size = cluster,
            .threads = config->blockDimX,
            .shared_bytes = config->sharedMemBytes};
  return run_grid() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* extents, const cuuint64_t* pitches, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  // These are limits of the emulator.
  REQUIRE(rank == 3 && steps[0] == 1 && steps[1] == 1 && steps[2] == 1 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
  REQUIRE(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  constexpr unsigned kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};  // in the order of CUtensorMapDataType
  const unsigned line_bytes = box[0] * kBytes[type], swizzle_bytes = 16 << swizzle;
  REQUIRE(!swizzle || line_bytes >= swizzle_bytes);

  // These are the driver's.
  REQUIRE(uintptr_t(map) % 64 == 0 && uintptr_t(base) % 16 == 0);
  REQUIRE(line_bytes % 16 == 0 && (!swizzle || line_bytes <= swizzle_bytes));
  for (int i = 0; i < 3; ++i) {
    REQUIRE(extents[i] > 0 && extents[i] <= 1ull << 32);
    REQUIRE(box[i] > 0 && box[i] <= 256);
    if (i < 2) REQUIRE(pitches[i] % 16 == 0 && pitches[i] < 1ull << 40);
  }
  *reinterpret_cast<TensorMap*>(map) = {.tag = TensorMap::kTag,
                                        .base = uintptr_t(base),
                                        .extents = {extents[0], extents[1], extents[2]},
                                        .pitches = {pitches[0], pitches[1]},
                                        .box = {box[0], box[1], box[2]},
                                        .element_bytes = kBytes[type],
                                        .swizzle_bytes = swizzle_bytes,
                                        .rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32};
  return CUDA_SUCCESS;
}

}  // extern "C"
