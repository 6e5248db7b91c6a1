// Takes one warp's accumulators through the generated functor, a chunk at a time: read from every input port,
// compute, write to every output port. Point 4 in pipeline.cuh gives the protocol.
//
// If the functor reads reductions of whole rows, further *passes* over the chunks come first, and take their terms.
#pragma once

#include <cutlass_backend/lean/across.cuh>
#include <cutlass_backend/lean/exchange.cuh>
#include <cutlass_backend/lean/pipeline.cuh>
#include <cutlass_backend/lean/ports.cuh>

namespace cutlass_backend::lean {

template <class G, class Functor, class = typename Functor::Inputs::Positions,
          class = typename Functor::Outputs::Positions, class = typename Functor::Across::Positions>
class Epilogue;

template <class G, class Functor, int... I, int... O, int... X>
class Epilogue<G, Functor, Indices<I...>, Indices<O...>, Indices<X...>> {
  template <int Index>
  using Input = InputPort<G, typename Functor::Inputs::template At<Index>, (G::kTmaInputs >> Index & 1)>;
  template <int Index>
  using Output = OutputPort<G, typename Functor::Outputs::template At<Index>, (G::kTmaOutputs >> Index & 1)>;
  template <int Index>
  using Across = typename Functor::Across::template At<Index>;
  using Accumulators = typename G::Accumulators;

  static constexpr int kInputs = sizeof...(I), kOutputs = sizeof...(O);
  static constexpr int kCopies = G::kForm == Form::kSiblings ? G::kParts : 1;  // of each tensor
  static constexpr int kLastPass = 1 + largest(-1, Across<X>::kPass...);
  static_assert(G::kOutputN % G::kChunkN == 0);

  // Shared memory holds, for each port in turn, a ring of buffers for each warp.
  template <int Before>
  static constexpr int kInputsAt =
      G::kEpilogueWarps * G::kInputDepth * (0 + ... + (I < Before ? Input<I>::kBufferBytes : 0));
  template <int Before>
  static constexpr int kOutputsAt =
      kInputsAt<kInputs> + G::kEpilogueWarps * G::kOutputDepth * (0 + ... + (O < Before ? Output<O>::kBufferBytes : 0));

  template <int Before>
  static constexpr int kRowReductions = (0 + ... + (X < Before && Across<X>::kRowWidth));

 public:
  static constexpr int kRowWidth = largest(0, Across<X>::kRowWidth...);
  using Rows = Exchange<G, kRowWidth, kRowReductions<sizeof...(X)>>;

  static constexpr int kTensors = kCopies * (kInputs + kOutputs);
  static constexpr int kBytes = kOutputsAt<kOutputs>;

  struct Barriers {
    FullBarrier arrived[G::kConsumerWarps][G::kInputDepth];

    CB_DEVICE void init(int warp) {
      for (FullBarrier& barrier : arrived[warp]) barrier.init(1);
    }
  };

  CB_ANYWHERE static constexpr void describe(Box* boxes) {
    for (int part = 0; part < kCopies; ++part) {
      ((boxes[part * kInputs + I] = Input<I>::box()), ...);
      ((boxes[kCopies * kInputs + part * kOutputs + O] = Output<O>::box()), ...);
    }
  }

  CB_DEVICE Epilogue(const Slot* slots, char* buffers, Barriers& barriers, int warp)
      : slots_(slots), buffers_(buffers), arrived_(barriers.arrived[warp]), warp_(warp) {}

  CB_DEVICE const Slot* inputs(int part) const { return slots_ + part * kInputs; }

  // These two start the loads that then run behind the main loop. A request commits the warp to run().
  CB_DEVICE void begin(const Strip<G>& strip) { (at<I>(inputs_).begin(input_slot<I>(strip), strip), ...); }
  CB_DEVICE void request(const Strip<G>& strip) const {
    constexpr int kLoads = loads_before(kLastPass + 1);
    if (kLoads > 0 && cute::elect_one_sync()) {
#pragma unroll
      for (int load = 0; load < G::kInputDepth; ++load) request(strip, load);
    }
  }

  CB_DEVICE void prefetch(const Strip<G>& strip) const { (at<I>(inputs_).prefetch(input_slot<I>(strip), strip), ...); }

  CB_DEVICE void run(const Strip<G>& strip, Accumulators& acc, void* workspace) {
    take_terms<0>(strip, acc, workspace);
    Tuple<Output<O>...> outputs;
    (at<O>(outputs).begin(output_slot<O>(strip), strip), ...);
    (at<X>(across_).prepare(Term<X, kLastPass>{*this, strip, acc}), ...);
#pragma unroll
    for (int chunk = 0; chunk < G::kChunks; ++chunk) {
      wait_for_inputs<kLastPass>(chunk);
      const Results results = evaluate<Functor::kOutputNeeds, kLastPass>(strip, acc, chunk);

      wait_for_output_buffer(chunk);
      (at<O>(outputs).write(output_slot<O>(strip), strip, chunk, output_buffer<O>(chunk), at<O>(results)), ...);
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) {
        (at<O>(outputs).store(output_slot<O>(strip), strip, chunk, output_buffer<O>(chunk)), ...);
        cute::tma_store_arrive();
        refill<kLastPass>(strip, chunk);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  CB_DEVICE void finish() const { cute::tma_store_wait<0>(); }

 private:
  // The outputs, and then the terms. The compiler drops the work for those that a caller does not read.
  using Results = Tuple<Fragment<G, typename Output<O>::T>..., Fragment<G, Select<0, float, Across<X>>>...>;

  template <int Index, int Pass>
  struct Term {
    const Epilogue& epilogue;
    const Strip<G>& strip;
    Accumulators& acc;

    CB_DEVICE Fragment<G, float> operator()(int chunk) const {
      return at<kOutputs + Index>(epilogue.template evaluate<Across<Index>::kNeeds, Pass>(strip, acc, chunk));
    }
  };

  // Runs this pass and the later ones, but for the last.
  template <int Pass>
  CB_DEVICE void take_terms(const Strip<G>& strip, Accumulators& acc, void* workspace) {
    if constexpr (Pass < kLastPass) {
#pragma unroll
      for (int chunk = 0; chunk < G::kChunks; ++chunk) {
        wait_for_inputs<Pass>(chunk);
        (port_in<X, Pass>().take(strip, chunk, Term<X, Pass>{*this, strip, acc}), ...);
        if constexpr (bytes_in(Pass) > 0) {
          cute::tma_store_fence();
          __syncwarp();
          if (cute::elect_one_sync()) refill<Pass>(strip, chunk);
        }
      }
      const Rows rows(workspace, strip);
      (port_in<X, Pass>().publish(rows, kRowReductions<X>), ...);
      Rows::wait([&] { return (true & ... & port_in<X, Pass>().collect(rows, kRowReductions<X>)); });
      (port_in<X, Pass>().conclude(), ...);
#pragma unroll
      for (auto& slab : acc) fence(slab);  // or the compiler would keep this pass's values for the next, and spill
      take_terms<Pass + 1>(strip, acc, workspace);
    }
  }

  // In any pass but its own, a port does nothing.
  template <int Index, int Pass>
  CB_DEVICE decltype(auto) port_in() {
    if constexpr (Across<Index>::kPass == Pass) {
      return at<Index>(across_);
    } else {
      return AcrossHooks{};
    }
  }

  template <unsigned Needed, int Pass>
  CB_DEVICE Results evaluate(const Strip<G>& strip, Accumulators& acc, int chunk) const {
    return compute(acc, strip.slab_of(chunk), strip.column_of(chunk) / 2, read_input<I, Needed, Pass>(strip, chunk)...,
                   read_across<X, Needed, Pass>(strip, acc, chunk)...);
  }

  template <int Index, unsigned Needed, int Pass>
  CB_DEVICE Fragment<G, typename Input<Index>::T> read_input(const Strip<G>& strip, int chunk) const {
    if constexpr (Needs::input(Needed, Index)) {
      constexpr int kFirst = loads_before(Pass);
      return at<Index>(inputs_).read(input_slot<Index>(strip), strip, chunk, input_buffer<Index>(kFirst + chunk));
    } else {
      return {};
    }
  }

  template <int Index, unsigned Needed, int Pass>
  CB_DEVICE Fragment<G, typename Across<Index>::Value> read_across(const Strip<G>& strip, Accumulators& acc,
                                                                   int chunk) const {
    if constexpr (Needs::across(Needed, Index)) {
      return at<Index>(across_).read(chunk, Term<Index, Pass>{*this, strip, acc});
    } else {
      return {};
    }
  }

  template <class... Arguments>
  CB_DEVICE static Results compute(const Accumulators& acc, int slab, int first, const Arguments&... arguments) {
    Results results;
#pragma unroll
    for (int i = 0; i < G::kChunkValues; ++i) {
      if constexpr (G::kProducts == 2) {
        const auto second = G::kJoinsRows ? acc[G::kSlabs + slab][first + i] : acc[slab][G::kOutputN / 2 + first + i];
        Functor::apply(acc[slab][first + i], second, arguments[i]..., at<O>(results)[i]...);
      } else {
        Functor::apply(acc[slab][first + i], arguments[i]..., at<O>(results)[i]..., at<kOutputs + X>(results)[i]...);
      }
    }
    return results;
  }

  // One bit for each pass that reads the input. The terms of heads are taken within the last.
  CB_ANYWHERE static constexpr unsigned readers(int input) {
    return ((Needs::input(Functor::kOutputNeeds, input) << kLastPass) | ... |
            (Needs::input(Across<X>::kNeeds, input) << (Across<X>::kPass < 0 ? kLastPass : Across<X>::kPass)));
  }
  CB_ANYWHERE static constexpr int bytes_in(int pass) {
    return (0 + ... + ((readers(I) >> pass & 1) * Input<I>::kBufferBytes));
  }

  // A *load* brings one chunk of a pass's inputs. The ring of buffers runs on from one pass into the next.
  CB_ANYWHERE static constexpr int loads_before(int pass) {
    int loads = 0;
    for (int earlier = 0; earlier < pass; ++earlier) loads += bytes_in(earlier) > 0 ? G::kChunks : 0;
    return loads;
  }

  template <int Pass = 0>
  CB_DEVICE void request(const Strip<G>& strip, int load) const {
    if constexpr (Pass <= kLastPass) {
      constexpr int kFirst = loads_before(Pass), kEnd = loads_before(Pass + 1), kExpected = bytes_in(Pass);
      if (load >= kEnd) return request<Pass + 1>(strip, load);
      arrived_[load % G::kInputDepth].arrive_and_expect_tx(kExpected);
      (request_input<I, Pass>(strip, load, load - kFirst), ...);
    }
  }

  template <int Index, int Pass>
  CB_DEVICE void request_input(const Strip<G>& strip, int load, int chunk) const {
    if constexpr (constexpr unsigned kLeft = readers(Index) >> Pass; kLeft & 1) {
      at<Index>(inputs_).request(input_slot<Index>(strip), strip, chunk, input_buffer<Index>(load),
                                 reinterpret_cast<uint64_t*>(&arrived_[load % G::kInputDepth]), kLeft == 1);
    }
  }

  template <int Pass>
  CB_DEVICE void refill(const Strip<G>& strip, int chunk) const {
    constexpr int kFirst = loads_before(Pass);
    if constexpr (bytes_in(Pass) > 0) request(strip, kFirst + chunk + G::kInputDepth);
  }

  template <int Pass>
  CB_DEVICE void wait_for_inputs(int chunk) {
    constexpr int kFirst = loads_before(Pass);
    if constexpr (bytes_in(Pass) > 0) {
      const int buffer = (kFirst + chunk) % G::kInputDepth;
      arrived_[buffer].wait(parities_ >> buffer & 1);
      parities_ ^= 1 << buffer;
    }
  }

  // Every tile starts at the ring's first buffer. The last tile's stores have had a whole main loop to finish.
  CB_DEVICE static void wait_for_output_buffer(int chunk) {
    if (chunk == 0) {
      cute::tma_store_wait<0>();
    } else if (chunk >= G::kOutputDepth) {
      cute::tma_store_wait<G::kOutputDepth - 1>();
    }
    __syncwarp();
  }

  template <int Index>
  CB_DEVICE const Slot& input_slot(const Strip<G>& strip) const {
    return strip.inputs[Index];
  }
  template <int Index>
  CB_DEVICE const Slot& output_slot(const Strip<G>& strip) const {
    return slots_[kCopies * kInputs + strip.origin.part * kOutputs + Index];
  }

  template <int Index>
  CB_DEVICE char* input_buffer(int load) const {
    return buffers_ + kInputsAt<Index> + (warp_ * G::kInputDepth + load % G::kInputDepth) * Input<Index>::kBufferBytes;
  }
  template <int Index>
  CB_DEVICE char* output_buffer(int chunk) const {
    return buffers_ + kOutputsAt<Index> +
           (warp_ * G::kOutputDepth + chunk % G::kOutputDepth) * Output<Index>::kBufferBytes;
  }

  const Slot* const slots_;
  char* const buffers_;
  FullBarrier* const arrived_;
  const int warp_;
  unsigned parities_ = 0;
  Tuple<Input<I>...> inputs_;
  Tuple<AcrossPort<G, Across<X>>...> across_;
};

}  // namespace cutlass_backend::lean
