// The shared library that loads and launches every kernel built by NVRTC.
#include <cutlass_backend/host/launcher.h>

using namespace cutlass_backend;

CB_EXPORT const char* cutlass_backend_open(const void* cubin, const char* name, int device, void** handle) {
  Launcher launcher{};
  CB_TRY(launcher.open(cubin, name, device));
  *handle = new Launcher(launcher);
  return nullptr;
}

CB_EXPORT long long cutlass_backend_workspace_bytes(const Launcher* launcher, const Call* call) {
  return launcher->workspace_bytes(*call);
}

CB_EXPORT const char* cutlass_backend_launch(const Launcher* launcher, const Call* call, const Data* data) {
  return launcher->launch(*call, *data);
}
