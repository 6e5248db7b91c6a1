// Remembers recent kernel parameters, tensor maps included. torch's allocator hands out the same addresses on every
// iteration of a model, so most launches find theirs here. Each thread has its own table, and needs no lock.
#pragma once

#include <cutlass_backend/abi.h>
#include <stddef.h>
#include <string.h>

namespace cutlass_backend {

template <class Params>
class Memo {
 public:
  // Sets `found` to the parameters of this launch, calling `build(Params&)` if they are not remembered.
  template <class Build>
  static const char* find(const void* kernel, const Call& call, const Data& data, Params*& found, Build build) {
    static thread_local Memo memo;
    const size_t call_bytes = offsetof(Call, views) + call.tensors * sizeof(View);
    const size_t data_bytes = call.tensors * sizeof(Datum);
    unsigned long long hash = 0;
    for (int i = 0; i < call.tensors; ++i) hash = (hash ^ data.tensors[i].integer) * 0x9e3779b97f4a7c15ull;

    Entry*& entry = memo.entries_[hash >> (64 - kBits)];
    if (!entry) entry = new Entry{};
    found = &entry->params;
    if (entry->kernel == kernel && !memcmp(entry->tensors, data.tensors, data_bytes) &&
        !memcmp(&entry->call, &call, call_bytes)) {
      return nullptr;
    }
    entry->kernel = nullptr;
    if (const char* error = build(entry->params)) return error;
    entry->kernel = kernel;
    memcpy(entry->tensors, data.tensors, data_bytes);
    memcpy(&entry->call, &call, call_bytes);
    return nullptr;
  }

  ~Memo() {
    for (Entry* entry : entries_) delete entry;
  }

 private:
  static constexpr int kBits = 9;

  struct Entry {
    Params params;
    const void* kernel;
    Datum tensors[kMaxTensors];
    Call call;
  };

  Entry* entries_[1 << kBits] = {};
};

}  // namespace cutlass_backend
