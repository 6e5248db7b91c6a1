// Checks that every access stays in the call's tensors, the block's shared memory, or the thread's own stack.
#include "machine.h"

namespace emulator {
namespace {

bool lies_in(const void* address, size_t bytes, const char* start, size_t size) {
  const size_t offset = uintptr_t(address) - uintptr_t(start);
  return offset < size && bytes <= size - offset;
}

void check_plain(const void* address, size_t bytes, bool writes, size_t alignment) {
  if (++accesses > kMostAccesses) fail("the kernel seems to loop for ever");
  if (lies_in(address, bytes, self->stack, kStackBytes)) return;
  if (!writes && lies_in(address, bytes, launch.parameters, launch.parameter_bytes)) return;
  const char* what = writes ? "a store" : "a load";
  if (lies_in(address, 1, self->block->shared, kSharedWindow)) {
    shared_offset(what, address, bytes, alignment);
  } else if (is_global(address, bytes, writes) || !is_in_kernel_library(address)) {
    check_global(what, address, bytes, writes, alignment);
    has_stored |= writes;
  }
}

}  // namespace

bool is_global(const void* address, size_t bytes, bool writes) {
  for (const Tensor& tensor : tensors) {
    if (lies_in(address, bytes, tensor.start, tensor.bytes) && (tensor.writable || !writes)) return true;
  }
  return false;
}

void check_global(const char* what, const void* address, size_t bytes, bool writes, size_t alignment) {
  if (uintptr_t(address) % alignment) fail("%s at %p is not aligned to %zu bytes", what, address, alignment);
  if (is_global(address, bytes, writes)) return;
  const auto offset = [&](const Tensor& tensor) { return long(uintptr_t(address) - uintptr_t(tensor.start)); };
  const auto gap = [&](const Tensor& tensor) { return std::max(-offset(tensor), offset(tensor) - long(tensor.bytes)); };
  const Tensor* nearest = &tensors[0];
  for (const Tensor& tensor : tensors) nearest = gap(tensor) < gap(*nearest) ? &tensor : nearest;
  fail("%s of %zu bytes is outside the call's %s: at byte %ld of %s, which has %zu", what, bytes,
       writes ? "outputs" : "tensors", offset(*nearest), nearest->name, nearest->bytes);
}

char* shared_memory() { return self->block->shared; }

unsigned shared_offset(const char* what, const void* address, size_t bytes, size_t alignment) {
  const long offset = uintptr_t(address) - uintptr_t(shared_memory());
  if (!lies_in(address, bytes, shared_memory(), launch.shared_bytes)) {
    fail("%s of %zu bytes at offset %ld is outside the %u of shared memory", what, bytes, offset, launch.shared_bytes);
  }
  if (offset % alignment) fail("%s at shared offset %ld is not aligned to %zu bytes", what, offset, alignment);
  return offset;
}

char* shared_at(const Block& block, size_t offset, size_t bytes) {
  if (!block.meeting.size) fail("a copy or an arrival uses the shared memory of block %u after its exit", block.index);
  if (offset + bytes > launch.shared_bytes) fail("offset %zu is outside shared memory", offset);
  return block.shared + offset;
}

// Under -fsanitize=kernel-address, g++ calls these before the kernel's plain loads and stores.
#define HOOKS(n)                                                                            \
  void __asan_load##n##_noabort(const void* address) { check_plain(address, n, false, n); } \
  void __asan_store##n##_noabort(const void* address) { check_plain(address, n, true, n); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16);
void __asan_loadN_noabort(const void* address, size_t bytes) { check_plain(address, bytes, false, 1); }
void __asan_storeN_noabort(const void* address, size_t bytes) { check_plain(address, bytes, true, 1); }
void __asan_handle_no_return() {}
}

}  // namespace emulator
