// The shared library that loads and launches every kernel built by NVRTC.
#include <cutlass_backend/host/launcher.h>

using namespace cutlass_backend;

CB_EXPORT const char* cutlass_backend_open(const void* cubin, const char* name, int device, void** handle) {
  Launcher launcher{};
  CB_TRY(open_context(device, &launcher.context));
  const auto scope = ContextScope::primary(launcher.context);
  CUmodule module;
  CUdeviceptr manifest;
  CB_TRY(CB_DRIVER(cuModuleLoadData)(&module, cubin));
  CB_TRY(CB_DRIVER(cuModuleGetFunction)(&launcher.function, module, name));
  CB_TRY(CB_DRIVER(cuModuleGetGlobal)(&manifest, nullptr, module, "cutlass_backend_manifest"));
  CB_TRY(CB_DRIVER(cuMemcpyDtoH)(&launcher.manifest, manifest, sizeof(Manifest)));
  CB_TRY(allow_shared_memory(launcher.function, launcher.manifest.shared_bytes));
  *handle = new Launcher(launcher);
  return nullptr;
}

CB_EXPORT long long cutlass_backend_workspace_bytes(const Launcher* launcher, const Call* call) {
  return launcher->workspace_bytes(*call);
}

CB_EXPORT const char* cutlass_backend_launch(const Launcher* launcher, const Call* call, const Data* data) {
  return launcher->launch(*call, *data);
}
