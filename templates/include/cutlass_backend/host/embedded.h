// Kernels whose cubins are part of the program, and the table that says which one runs a call.
#pragma once

#include <cutlass_backend/host/launcher.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace cutlass_backend {

[[noreturn]] inline void fail(const std::string& why) { throw std::runtime_error("cutlass_backend: " + why); }

class Embedded {
 public:
  struct Loaded {
    Launcher launcher;
    int sm_count;
  };

  Embedded(const char* name, const char* cubin) : name(name), cubin_(cubin) {}

  // Loads it on first use.
  const Loaded& on(int device) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = loaded_.find(device); found != loaded_.end()) return found->second;
    Loaded loaded{};
    if (const char* error = load(device, loaded)) fail(std::string(name) + " could not be loaded: " + error);
    return loaded_.emplace(device, loaded).first->second;
  }

  const char* const name;

 private:
  const char* load(int device, Loaded& loaded) const {
    CB_TRY(loaded.launcher.open(cubin_, name, device));
    return message(CB_DRIVER(cuDeviceGetAttribute)(&loaded.sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                                   loaded.launcher.context.device));
  }

  const char* const cubin_;
  std::mutex mutex_;
  std::map<int, Loaded> loaded_;
};

// A call takes the first row that reaches its batch * M * N * K. The last row reaches any.
struct Row {
  double up_to;
  Embedded* kernel;
  int swizzle, along_n, splits;
};

}  // namespace cutlass_backend
