// The time loop of a recurrent layer: one GEMM for the inputs of many steps, then each step over
// the sequences still running. oneDNN's own primitives lack lengths and activations.
//
// It runs any number of calls that have the same weights. They share the GEMMs, which keep rows
// apart, and nothing else: each has its own layout, states, bias, activations and scales.
#pragma once

#include <deque>
#include <utility>

#include "kernels/rnn/recurrence_gemm.h"
#include "kernels/rnn/sequences.h"

namespace kernelserve {

// Some of a weight's blocks of columns, in the order in which a panel is to hold them.
inline PanelSource gate_columns(const RecurrentShape& shape, recurrent::Input weight, Index first,
                                Index count) {
  const auto blocks = shape.gate_blocks.begin() + first;
  const auto gates = static_cast<Index>(shape.gate_blocks.size());
  const bool of_hidden = weight == recurrent::kWeightH;
  const DType dtype = of_hidden ? shape.weight_h : shape.weight_x;
  return {dtype, {gates * shape.units, 1}, 1, {blocks, blocks + count}, shape.precision, of_hidden};
}

// What a plan keeps of an LSTM or a GRU.
class RecurrentKernel : public Kernel {
 public:
  void prepare(const Arguments& arguments) const override;
  const void* shared_weight(const Arguments& arguments) const override;
  bool can_batch_with(const Arguments& arguments, const Member& other) const override;
  const char* run(Arguments& arguments) const override;
  Index scratch_bytes() const override;
  Index held_bytes() const override;

  const RecurrentShape& shape() const { return shape_; }
  const Panels& from_input() const { return from_input_; }
  const std::vector<Panels>& from_hidden() const { return from_hidden_; }

 protected:
  // `from_hidden` has the panels of each GEMM that a step takes of weight_h.
  RecurrentKernel(const char* name, const RecurrentShape& shape, Panels from_input,
                  std::vector<Panels> from_hidden);

  const char* name() const { return name_.c_str(); }

 private:
  RecurrentShape shape_;
  Panels from_input_;
  std::vector<Panels> from_hidden_;
  std::string name_;
};

// The two outputs that a state has: its value after every step, and after the last.
struct StateOutputs {
  // Calls write(target) for each place where the state after a step goes. Step -1 is the start.
  template <class Write>
  void publish(const Sequence& sequence, Index step, const Write& write) const {
    if (every.data && step >= 0) write(every + sequence.row(step) * units);
    if (last.data && step + 1 == sequence.length) write(last + sequence.number * units);
  }

  Target every, last;
  Index units;
};

// One call's part in a run.
struct RecurrentCall {
  static constexpr int kBias = recurrent::kOwnInputs, kHidden = 0;

  // `zero` is the byte that fills the padding of hidden.
  RecurrentCall(const RecurrentKernel& kernel, Arguments& given, DType hidden_dtype,
                std::uint8_t zero = 0);

  // Allocates this output and the next.
  StateOutputs allocate(int output, DType dtype, std::uint8_t zero) const;
  void publish(const Sequence& sequence, Index step, Source h) const {
    hidden.publish(sequence, step, [&](Target to) { microkernels().convert(h, to, shape.units); });
  }

  const RecurrentShape& shape;
  Arguments& arguments;
  const Batch batch;
  const std::vector<float> bias;  // laid out as the panels are
  StateOutputs hidden;
  float* direct_hidden = nullptr;  // takes the place of hidden.every if the gates can write there
};

template <class Call>
std::deque<Call> calls_of(const std::vector<Member>& members) {
  std::deque<Call> calls;
  for (const Member& member : members) {
    calls.emplace_back(static_cast<const typename Call::Layer&>(*member.kernel), *member.arguments);
  }
  return calls;
}

// One run, from each sequence's first step to its last. It keeps h by rank, as [sequences, units].
class TimeLoop {
 public:
  template <class Call>
  TimeLoop(const std::deque<Call>& calls, const PackedWeight& weight_x)
      : TimeLoop(pointers_to(calls), weight_x) {}

  // Calls advance(step, running) for each step, which must fill next_h() through destination().
  // Then it calls publish(step, rank) for each of those ranks, as it does at first with step -1.
  template <class Advance, class Publish>
  void run(const Advance& advance, const Publish& publish) {
    start();
    for (Index rank = 0; rank < sequences_.count(); ++rank) publish(-1, rank);
    for (Index step = 0; step < sequences_.longest();) {
      const Index end = multiply_inputs(step);
      for (first_row_ = 0; step < end; ++step) {
        const Index running = sequences_.running(step);
        find_rows(step, running);
        advance(step, running);
        std::swap(h_, next_h_);
        for (Index rank = 0; rank < running; ++rank) publish(step, rank);
        first_row_ += running;
      }
    }
  }

  // Multiplies the first `running` rows of a state by a weight. Then it calls
  // body(call, tile, its sums, worker) on tiles whose sequences all belong to that call.
  template <class Body>
  void multiply(Source state, const PackedWeight& weight, Index running, const Body& body) {
    const Panels& panels = weight.panels();
    const char* staged = stage(state, panels, running);
    const auto take = [&](const PanelTile& tile, int worker) {
      float* sums = tiles_.of<float>(worker);
      prefetch_input_sums(tile);
      weight.multiply(staged + tile.row * panels.row_bytes(), tile.rows, tile.panel, sums, worker);
      for (Index rank = tile.row, end = rank; rank < tile.row + tile.rows; rank = end) {
        const Index call = sequences_[rank].call;
        while (end < tile.row + tile.rows && sequences_[end].call == call) ++end;
        body(call, PanelTile{tile.panel, rank, end - rank},
             sums + (rank - tile.row) * panels.width(), worker);
      }
    };
    for_each_tile(panels, units_, running, kStepRows, take, h_ > next_h_);  // they swap each step
  }

  const Sequences& sequences() const { return sequences_; }
  float* h(Index rank) const { return h_ + rank * units_; }
  float* next_h(Index rank) const { return next_h_ + rank * units_; }
  // The current step's x * weight_x, as [rows, width].
  float* input_sums(const PanelTile& tile) const {
    return sums_at(tile.panel, first_row_ + tile.row);
  }
  NextHidden destination(const PanelTile& tile, Index panel_units) const {
    const Index first = tile.panel * panel_units;
    return {std::min(panel_units, units_ - first),
            {next_h(tile.row) + first, units_},
            {hidden_rows_[tile.row] ? &hidden_rows_[tile.row] : nullptr, first}};
  }

 private:
  using Calls = std::vector<const RecurrentCall*>;

  template <class Call>
  static Calls pointers_to(const std::deque<Call>& calls) {
    Calls pointers;
    for (const Call& call : calls) pointers.push_back(&call);
    return pointers;
  }

  TimeLoop(Calls calls, const PackedWeight& weight_x);

  void start();
  // Multiplies the inputs of as many steps as fit a chunk. Returns the step after the last.
  Index multiply_inputs(Index step);
  const char* stage(Source state, const Panels& panels, Index running);
  void find_rows(Index step, Index running);
  // The weights have pushed them out of the cache, and the gates would wait for them.
  void prefetch_input_sums(const PanelTile& tile) const {
    const float* sums = input_sums(tile);
    const Index count = tile.rows * weight_x_.panels().width();
    for (Index at = 0; at < count; at += kCacheLine / 4) __builtin_prefetch(sums + at, 0, 2);
  }
  float* sums_at(Index panel, Index row) const {
    return input_sums_.data<float>() + (panel * chunk_rows_ + row) * weight_x_.panels().width();
  }

  const Calls calls_;
  const Sequences sequences_;
  const Index inputs_, units_;
  const PackedWeight& weight_x_;
  const Index chunk_rows_;  // few enough that their sums stay in the cache
  const Block staged_x_, input_sums_, states_;
  std::optional<Block> staged_state_;
  const Scratch tiles_;
  float *h_, *next_h_;
  std::vector<Source> x_rows_;       // of the current chunk
  Index first_row_ = 0;              // of the current step, within the chunk
  std::vector<float*> hidden_rows_;  // where the current step goes in direct_hidden, by rank
};

}  // namespace kernelserve
