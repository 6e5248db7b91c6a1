// The main program of a standalone kernel: makes tensors, checks the kernel against a naive one, and times it.
#pragma once

#include <cutlass_backend/host/launcher.h>

#include <cutlass_backend/standalone/reference.cuh>

namespace cutlass_backend::standalone {

// As in ir/product.py.
template <class OperandA, class OperandB, class Sum, Form How, int Parts, bool JoinsRows, bool TransposesBack,
          class Route>
struct Product : Route {
  using A = OperandA;
  using B = OperandB;
  using Accumulator = Sum;
  static constexpr Form kForm = How;
  static constexpr int kParts = Parts, kCopies = How == Form::kSiblings ? Parts : 1;
  static constexpr bool kJoinsRows = JoinsRows, kTransposesBack = TransposesBack;
  static constexpr bool kJoinsColumns = (How == Form::kGated || How == Form::kSiblings) && !JoinsRows;
  static constexpr int kAccumulators = How == Form::kGated ? 2 : 1;
};

// The sizes that are given are each part's.
template <class Product>
Work parse(int argc, char** argv, Work work) {
  if (argc == 1) return work;
  int* fields[] = {&work.m, &work.n, &work.k, &work.batch, &work.swizzle, &work.along_n, &work.splits};
  bool valid = argc >= 4 && argc <= 8;
  for (int i = 1; valid && i < argc; ++i) {
    char* end;
    const long value = strtol(argv[i], &end, 10);
    valid = end != argv[i] && !*end && value >= (i < 6) && value <= 0x7ffffc00 / Product::kParts;
    *fields[i - 1] = value;
  }
  if (!valid) {
    require(
        "the arguments are [M N K [BATCH [SWIZZLE [ALONG_N [SPLITS]]]]]: positive numbers, but ALONG_N is 0 or 1, "
        "and SPLITS is 0 for stream-K");
  }
  if (Product::kGrouped && work.batch != Product::kGroups)
    require("this kernel was built for another number of groups");
  int& joined = Product::kForm == Form::kSummed ? work.k : Product::kJoinsRows ? work.m : work.n;
  for (int part = 0; part < Product::kParts; ++part) work.extents[part] = joined;
  joined *= Product::kParts;
  return work;
}

// An index selects from as many lines as it is long.
template <class Product>
void make_part(const Work& work, int m, int n, int k, Bound* part) {
  const int a_batch = Product::kGrouped ? 1 : work.batch, b_batch = Product::kRaggedK ? 1 : work.batch;
  part[kA] = Product::A::make(a_batch, m, k, 1), part[kB] = Product::B::make(b_batch, n, k, work.k);
  make_scales<typename Product::AScales>(part, a_batch, m, k),
      make_scales<typename Product::BScales>(part, b_batch, n, k);
  if constexpr (Product::kGrouped) part[Product::kOffsetsSlot] = make_offsets(work.batch, Product::kRaggedK ? k : m);
  if constexpr (Product::kNormalises) {
    if ((Product::kNormalised == kA ? m : n) > kMaxNormRows || work.batch > 1)
      require("this kernel's norm takes fewer rows, and no batch");
    using T = typename Product::B::Element;
    part[Product::kNormSlot] =
        make_tensor<InMemory<T, Step::kNone, Step::kUnit, Step::kNone, Align::kStart>>(1, k, 1, {8, 4, .125f});
  }
  if constexpr (Product::kDefers) {
    if (work.batch > 1) require("this kernel's norm takes no batch");
    part[Product::kNormSlot] =
        make_tensor<Squares>(1, Product::kDeferred == kA ? m : n, ceil_div(k, kGroupColumns), {64, 1, 2});
  }
  if constexpr (Product::kAdapts) {
    part[Product::kAdapterSlot + kA] = Product::A::make(a_batch, m, Product::kRank, 1);
    part[Product::kAdapterSlot + kB] = Product::B::make(b_batch, n, Product::kRank, Product::kRank);
  }
  if constexpr (Product::kGathers) {
    const int length = !kGathersRows<Product> ? k : Product::kGathered == kA ? m : n;
    part[Product::kIndexSlot] = make_permutation<typename Product::Index>(length);
  }
}

// Makes the tensors of one application of the epilogue. Parts that are not summed share one operand.
template <class Product, class Functor, int... I, int... O>
void make_tensors(const Work& work, int copy, Application<Functor>* all, Indices<I...>, Indices<O...>) {
  using Inputs = typename Functor::Inputs;
  using Outputs = typename Functor::Outputs;
  constexpr bool kSummed = Product::kForm == Form::kSummed;
  const int batch = Product::kRaggedRows ? 1 : work.batch, a_rows = Product::kJoinsRows ? work.extents[copy] : work.m;
  const int b_rows = Product::kJoinsColumns ? work.extents[copy] : work.n;
  const int m = Product::kTransposesBack ? b_rows : a_rows, n = Product::kTransposesBack ? a_rows : b_rows;
  Application<Functor>& it = all[copy] = {batch, m, n, Product::kParts / Product::kCopies};
  for (int part = 0; part < it.parts; ++part) {
    Bound* const slots = it.operands + part * Product::kSlots;
    make_part<Product>(work, a_rows, b_rows, kSummed ? work.extents[part] : work.k, slots);
    if constexpr (Product::kJoinsRows) {
      slots[kB] = all[0].operands[kB];
    } else if constexpr (!kSummed) {
      for (const int slot : {kA, Product::AScales::kSlot}) slots[slot] = all[0].operands[slot];
    }
    if (Product::kNormalises || Product::kDefers) slots[Product::kNormSlot] = all[0].operands[Product::kNormSlot];
    if (Product::kAdapts && Product::kAccumulators > 1)
      slots[Product::kAdapterSlot] = it.operands[Product::kAdapterSlot];
  }
  // With ragged rows, only an input that is the same for all rows of a group can differ from group to group.
  const auto batch_of = [&](Step row) { return row == Step::kNone ? work.batch : batch; };
  ((it.inputs[I] = make_input<typename Inputs::template At<I>>(batch_of(Inputs::template At<I>::kRow), m, n)), ...);
  ((it.outputs[O] = make_output<typename Outputs::template At<O>>(batch, m, n)), ...);
  (make_row_index<typename Inputs::template At<I>>(it.inputs, m), ...);
  (make_row_index<typename Outputs::template At<O>>(it.inputs, m), ...);
}

// Lists the tensors in the order of abi.h.
template <class Product, class Functor, int Copies>
void bind(const Application<Functor> (&all)[Copies], Call& call, Data& data) {
  const auto append = [&](const Bound* tensors, int count) {
    for (int i = 0; i < count; ++i, ++call.tensors) {
      call.views[call.tensors] = tensors[i].view, data.tensors[call.tensors] = tensors[i].datum;
    }
  };
  for (const auto& it : all) append(it.operands, it.parts * Product::kSlots);
  for (const auto& it : all) append(it.inputs, Functor::Inputs::kSize);
  for (const auto& it : all) append(it.outputs, Functor::Outputs::kSize);
}

// A kernel that has a Manifest, as the shared launcher would open it.
inline Launcher open_with_manifest(const void* symbol, const void* manifest) {
  Launcher launcher{};
  require(open_context(0, &launcher.context));
  require(cudaMemcpyFromSymbol(&launcher.manifest, manifest, sizeof(Manifest)));
  require(cudaGetFuncBySymbol(&launcher.function, symbol));
  require(allow_shared_memory(launcher.function, launcher.manifest.shared_bytes));
  return launcher;
}

template <class Kernel>
double seconds_per_launch(const Kernel& kernel, const Call& call, const Data& data) {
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
  return milliseconds / 1e3 / kRepeats;
}

// N must be a multiple of `head`. `open()` returns something that has launch(Call, Data).
template <class Product, class Functor, class Open>
int run(int argc, char** argv, Work defaults, int head, Open open) {
  constexpr typename Functor::Inputs::Positions inputs;
  constexpr typename Functor::Outputs::Positions outputs;
  Call call{parse<Product>(argc, argv, defaults)};
  const Work& work = call.work;
  require(cudaDeviceGetAttribute(&call.sm_count, cudaDevAttrMultiProcessorCount, 0));
  Application<Functor> all[Product::kCopies];
  for (int copy = 0; copy < Product::kCopies; ++copy) make_tensors<Product>(work, copy, all, inputs, outputs);
  if (all[0].n % head)
    require(Product::kTransposesBack ? "M must be a whole number of heads" : "N must be a whole number of heads");
  Data data{};
  bind<Product>(all, call, data);
  const auto kernel = open();
  if constexpr (kSame<decltype(open()), Launcher>) data.workspace = poisoned(kernel.workspace_bytes(call));

  require(kernel.launch(call, data));
  unsigned long long wrong = 0;
  for (const auto& it : all) wrong += count_wrong<Product>(it, outputs);

  const double seconds = seconds_per_launch(kernel, call, data);
  const double flops = 2.0 * (Product::kGrouped ? 1 : work.batch) * work.m * work.n * work.k;
  printf("M=%d N=%d K=%d batch=%d: %.1f us, %.1f TFLOP/s, ", work.m, work.n, work.k, work.batch, seconds * 1e6,
         flops / seconds / 1e12);
  wrong ? printf("MISMATCH in %llu elements\n", wrong) : printf("matches the reference\n");
  return wrong ? kMismatch : 0;
}

}  // namespace cutlass_backend::standalone
