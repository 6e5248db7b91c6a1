// libcuda.so.1 for a process that runs a package on CPU tensors. The emulator, which it links to, has the rest.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>
#include <string>

#include "../../emulator/machine/machine.h"

namespace {

std::string launches;
void* current_stream;

template <class Function>
Function* emulated(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

void emulator_prepare(const emulator::Tensor* first, int count, uint64_t seed);

void set_current_stream(void* stream) { current_stream = stream; }

int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = current_stream, 0; }

// A line for each launch since the last call: the kernel, its stream, and its number of blocks.
const char* take_launches() {
  static std::string taken;
  return taken = launches, launches.clear(), taken.c_str();
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return *value = 4, attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  // The package allocates its own tensors, so the emulator cannot be told where they end.
  const emulator::Tensor memory{"memory", reinterpret_cast<char*>(4096), size_t(1) << 62, true};
  emulator_prepare(&memory, 1, launches.size());
  Dl_info kernel;
  dladdr(*reinterpret_cast<void**>(function), &kernel);
  launches += std::string(kernel.dli_sname) + " " + std::to_string(uintptr_t(config->hStream)) + " " +
              std::to_string(config->gridDimX) + "\n";
  return emulated(cuLaunchKernelEx, "cuLaunchKernelEx")(config, function, parameters, extra);
}

}  // extern "C"
