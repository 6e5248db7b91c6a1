// Ends a launch, and says what went wrong and where. build.py turns each `@offset` into a line of the source.
#include <dlfcn.h>
#include <stdarg.h>

#include "machine.h"

namespace emulator {
namespace {

const char* library_of(const void* address) {
  Dl_info info;
  return dladdr(address, &info) ? static_cast<const char*>(info.dli_fbase) : nullptr;
}

// A frame starts with the address of its caller's frame, followed by the address to return to.
std::string call_stack(const Thread& thread, void* innermost) {
  std::string text;
  for (auto frame = static_cast<char**>(innermost); size_t((char*)frame - thread.stack) < kStackBytes;) {
    if (is_in_kernel_library(frame[1])) text += " @" + std::to_string(frame[1] - 1 - library_of(frame[1]));
    if ((char**)frame[0] <= frame) break;
    frame = (char**)frame[0];
  }
  return text;
}

std::string name_of(const Thread& thread) {
  return "block " + std::to_string(thread.block->index) + ", warp " + std::to_string(thread.index / 32) + ", lane " +
         std::to_string(thread.index % 32);
}

}  // namespace

bool is_in_kernel_library(const void* address) { return library_of(address) == library_of((void*)launch.kernel); }

void fail(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  fault = self ? name_of(*self) + ": " + text + call_stack(*self, __builtin_frame_address(0)) : text;
  _longjmp(after_fault, 1);
}

void trap() { fail("the kernel traps"); }

// Of the threads of a block that wait for the same thing, only the first is listed.
void fail_with_deadlock(const std::vector<Thread>& threads) {
  fault = "deadlock: no thread can run, and no copy is in flight";
  std::set<std::pair<const Block*, const void*>> listed;
  for (const Thread& thread : threads) {
    if (!thread.awaited || !listed.insert({thread.block, thread.awaited}).second) continue;
    fault += "\n" + name_of(thread) + " waits at " + thread.reason + describe_mbarrier(*thread.block, thread.awaited) +
             call_stack(thread, thread.frame);
  }
  _longjmp(after_fault, 1);
}

// g++ calls this in place of a division that would end the process.
extern "C" void __ubsan_handle_divrem_overflow() { fail("an integer is divided by zero"); }

}  // namespace emulator
