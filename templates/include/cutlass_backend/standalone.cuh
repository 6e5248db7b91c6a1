// The main program of a standalone kernel: makes tensors, checks the kernel against a naive one, and times it.
#pragma once

#include <cutlass_backend/host/driver.h>
#include <stdio.h>
#include <stdlib.h>

#include <cutlass_backend/access.cuh>

namespace cutlass_backend::standalone {

constexpr int kMismatch = 1, kFailure = 2;  // exit statuses

inline void require(const char* error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", error);
  exit(kFailure);
}
inline void require(cudaError_t status) { require(status ? cudaGetErrorString(status) : nullptr); }

// Small multiples of `unit`, whose products sum exactly. Integers are positive.
template <class T>
__global__ void fill(T* data, i64 count, unsigned seed, float unit) {
  for (i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x; i < count; i += gridDim.x * i64(blockDim.x)) {
    unsigned long long x = (i + 1) * 0x9e3779b97f4a7c15ull + seed * 0xd1b54a32d192ed03ull;
    x = (x ^ x >> 31) * 0xbf58476d1ce4e5b9ull;
    const int random = (x ^ x >> 29) >> 20 & 63;
    data[i] = narrow<T>(kSame<T, bool> ? random % 2 : kSame<Wide<T>, float> ? (random - 32) * unit : random % 7 + 1);
  }
}

// A tensor laid out as `Access` says, with every pitch aligned. A `unit` of 0 fills it with NaN.
template <class Access>
Bound make_tensor(int batch, int rows, int columns, float unit) {
  using T = typename Access::Element;
  Bound tensor{};
  tensor.view.rows = rows, tensor.view.columns = columns;
  if constexpr (!Access::kInMemory) {
    kSame<Wide<T>, float> ? void(tensor.datum.real = 1.5) : void(tensor.datum.integer = 1);
    return tensor;
  }
  if (Access::kAlign == Align::kWhole && columns * sizeof(T) % 16) require("this kernel needs rows of whole 16 bytes");
  i64 span = 1;
  const auto lay_out = [&](Axis& axis, Step step, int extent) {
    if (step == Step::kNone) return;
    axis.stride = span;
    if (step == Step::kSplit) axis.period = ceil_div(extent, 3), axis.outer_stride = span * axis.period;
    span = (span * extent + 15) / 16 * 16;
  };
  if (Access::kRow == Step::kUnit) lay_out(tensor.view.row, Access::kRow, rows);
  lay_out(tensor.view.column, Access::kColumn, columns);
  if (Access::kRow != Step::kUnit) lay_out(tensor.view.row, Access::kRow, rows);
  lay_out(tensor.view.batch, Access::kBatch, batch);

  static unsigned seed = 0;
  require(cudaMalloc(&tensor.datum.pointer, span * sizeof(T)));
  if (unit == 0) require(cudaMemset(tensor.datum.pointer, 0xff, span * sizeof(T)));
  if (unit != 0) fill<<<1024, 256>>>(static_cast<T*>(tensor.datum.pointer), span, ++seed, unit);
  return tensor;
}

template <class T>
CB_DEVICE bool differs(T got, Wide<T> expected) {
  if constexpr (kSame<Wide<T>, float>) {
    const float a = widen(got), b = cast<T>(expected);
    return !(a == b || (isnan(a) && isnan(b)) || fabsf(a - b) <= 0.02f * fabsf(b) + 1e-3f);
  } else {
    using Bits = Select<kSame<T, bool>, T, u8>;  // a poisoned bool is neither true nor false
    return reinterpret_cast<const Bits&>(got) != static_cast<Bits>(expected);
  }
}

template <class Element, bool KMajor>
using Operand = InMemory<Element, Step::kStrided, KMajor ? Step::kStrided : Step::kUnit,
                         KMajor ? Step::kUnit : Step::kStrided, Align::kStart>;

struct Tensors {
  Bound all[kMaxTensors];
};

// Computes one element, and compares it with what the kernel under test stored.
template <class A, class B, class Functor, int... I, int... O>
CB_DEVICE bool is_wrong(const Work& work, const Bound* tensors, i64 index, Indices<I...>, Indices<O...>) {
  using Inputs = typename Functor::Inputs;
  using Outputs = typename Functor::Outputs;
  const Bound *inputs = tensors + kOperands, *outputs = inputs + Inputs::kSize;
  const int column = index % work.n, row = index / work.n % work.m, batch = index / work.n / work.m;
  float acc = 0;
  for (int k = 0; k < work.k; ++k) acc += A::load(tensors[0], batch, row, k) * B::load(tensors[1], batch, column, k);
  Tuple<Wide<typename Outputs::template At<O>::Element>...> expected;
  Functor::apply(acc, Inputs::template At<I>::load(inputs[I], batch, row, column)..., at<O>(expected)...);
  return (differs(*Outputs::template At<O>::address(outputs[O], batch, row, column), at<O>(expected)) || ...);
}

template <class A, class B, class Functor>
__global__ void compare(Work work, const __grid_constant__ Tensors tensors, unsigned long long* wrong) {
  const i64 count = i64(work.batch) * work.m * work.n;
  for (i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x; i < count; i += gridDim.x * i64(blockDim.x)) {
    if (is_wrong<A, B, Functor>(work, tensors.all, i, typename Functor::Inputs::Positions{},
                                typename Functor::Outputs::Positions{})) {
      atomicAdd(wrong, 1);
    }
  }
}

inline Work parse(int argc, char** argv, Work work) {
  int* fields[] = {&work.m, &work.n, &work.k, &work.batch, &work.swizzle, &work.along_n};
  bool valid = argc == 1 || (argc >= 4 && argc <= 7);
  for (int i = 1; valid && i < argc; ++i) {
    char* end;
    const long value = strtol(argv[i], &end, 10);
    valid = end != argv[i] && !*end && value >= (i < 6) && value <= 0x7ffffc00;
    *fields[i - 1] = value;
  }
  if (!valid) require("the arguments are [M N K [BATCH [SWIZZLE [ALONG_N]]]]: positive numbers, and 0 or 1");
  return work;
}

template <class A, class B, class Functor, int... I, int... O>
Tensors make_tensors(const Work& work, Indices<I...>, Indices<O...>) {
  const float unit = 1.f / 16, scale = exp2f(-roundf(log2f(work.k) / 2));
  return {{make_tensor<A>(work.batch, work.m, work.k, unit), make_tensor<B>(work.batch, work.n, work.k, unit * scale),
           make_tensor<typename Functor::Inputs::template At<I>>(work.batch, work.m, work.n, unit)...,
           make_tensor<typename Functor::Outputs::template At<O>>(work.batch, work.m, work.n, 0)...}};
}

// `open()` returns something that has launch(Call, Data).
template <class A, class B, class Functor, class Open>
int run(int argc, char** argv, Work defaults, Open open) {
  constexpr typename Functor::Inputs::Positions inputs;
  constexpr typename Functor::Outputs::Positions outputs;
  Call call{parse(argc, argv, defaults), 0, kOperands + Functor::Inputs::kSize + Functor::Outputs::kSize};
  const Work& work = call.work;
  require(cudaDeviceGetAttribute(&call.sm_count, cudaDevAttrMultiProcessorCount, 0));
  const Tensors tensors = make_tensors<A, B, Functor>(work, inputs, outputs);
  Data data{};
  for (int i = 0; i < call.tensors; ++i) call.views[i] = tensors.all[i].view, data.tensors[i] = tensors.all[i].datum;
  const auto kernel = open();

  unsigned long long *counter, wrong = 0;
  require(cudaMalloc(&counter, sizeof(wrong)));
  require(cudaMemset(counter, 0, sizeof(wrong)));
  require(kernel.launch(call, data));
  compare<A, B, Functor><<<4096, 256>>>(work, tensors, counter);
  require(cudaMemcpy(&wrong, counter, sizeof(wrong), cudaMemcpyDeviceToHost));

  constexpr int kRepeats = 10;
  cudaEvent_t start, end;
  float milliseconds;
  require(cudaEventCreate(&start));
  require(cudaEventCreate(&end));
  require(kernel.launch(call, data));
  require(cudaEventRecord(start));
  for (int i = 0; i < kRepeats; ++i) require(kernel.launch(call, data));
  require(cudaEventRecord(end));
  require(cudaEventSynchronize(end));
  require(cudaEventElapsedTime(&milliseconds, start, end));

  const double seconds = milliseconds / 1e3 / kRepeats, flops = 2.0 * work.batch * work.m * work.n * work.k;
  printf("M=%d N=%d K=%d batch=%d: %.1f us, %.1f TFLOP/s, ", work.m, work.n, work.k, work.batch, seconds * 1e6,
         flops / seconds / 1e12);
  wrong ? printf("MISMATCH in %llu elements\n", wrong) : printf("matches the reference\n");
  return wrong ? kMismatch : 0;
}

}  // namespace cutlass_backend::standalone
