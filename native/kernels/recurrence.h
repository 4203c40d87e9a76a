// The time loop of a recurrent layer: one product for the inputs of many steps, then each step over
// the sequences still running. oneDNN's own primitives lack lengths and activations.
//
// Each panel holds all the gates of a few units. A worker therefore finishes those units alone,
// and keeps the same panels in its own cache from one step to the next.
#pragma once

#include <utility>

#include "core/threads.h"
#include "kernels/panels.h"
#include "kernels/sequences.h"

namespace kernelserve {

// Inputs are multiplied about this many rows at a time, so that the sums stay in the cache.
constexpr Index kChunkRows = 128;
constexpr Index kStepRows = 64;  // of one task within a step

// Some of a weight's `gates` blocks of columns, in the order in which a panel is to hold them.
inline PanelSource gate_columns(DType dtype, Index gates, Index units, std::vector<Index> blocks) {
  return {dtype, {gates * units, 1}, 1, std::move(blocks)};
}

// Builds the primitives for the products of a step.
inline void support_steps(Panels& panels, Index sequences) {
  panels.support_up_to(std::clamp<Index>(sequences, 1, kStepRows), 16);
}

// A weight, packed for one run.
class PackedWeight {
 public:
  PackedWeight(const Panels& panels, const Buffer& weight, Quantization quantization = {});

  const Panels& panels() const { return panels_; }
  // tile[rows, width] = the real values of staged rows * one panel
  void multiply(const void* staged, Index rows, Index panel, float* tile, int worker) const;

 private:
  const Panels& panels_;
  const std::shared_ptr<Block> pack_;
  const Quantization quantization_;
  const Scratch scratchpads_;
};

// The part of a step that one task does: a panel, for the sequences from a rank on.
struct StepTile {
  Index panel, rank, rows;
};

// Calls body(tile, worker) on tiles that cover a product of the first `running` ranks.
template <class Body>
void for_each_tile(const Panels& panels, Index depth, Index running, const Body& body) {
  const Index blocks = ceil_div(running, kStepRows);
  const Index cost = 2 * (std::min(running, kStepRows) + 2) * depth * panels.width();
  parallel_for(panels.count() * blocks, cost, [&](Index begin, Index end, int worker) {
    for (Index task = begin; task < end; ++task) {
      const Index rank = task % blocks * kStepRows;
      body(StepTile{task / blocks, rank, std::min(kStepRows, running - rank)}, worker);
    }
  });
}

// One run, from each sequence's first step to its last. It keeps h by rank, as [sequences, units].
class TimeLoop {
 public:
  TimeLoop(const Sequences& sequences, Source x, Index inputs, Index units,
           const PackedWeight& weight_x);

  // What the loop and a layer's own states take, roughly, apart from packs.
  static Index scratch_bytes(const Panels& from_input, Index sequences, Index units);

  // Calls advance(running) for each step, which must fill next_h() through destination(). Then it
  // calls publish(step, running), as it does at first for h0 with step -1. The steps of h go
  // straight to `hidden` as well, unless that is null.
  template <class Advance, class Publish>
  void run(const float* h0, float* hidden, const Advance& advance, const Publish& publish) {
    start(h0);
    publish(-1, sequences_.count());
    for (Index step = 0; step < sequences_.longest();) {
      const Index end = multiply_inputs(step);
      for (first_row_ = 0; step < end; ++step) {
        const Index running = sequences_.running(step);
        if (hidden) find_rows(hidden, step, running);
        advance(running);
        std::swap(h_, next_h_);
        publish(step, running);
        first_row_ += running;
      }
    }
  }

  float* h(Index rank) const { return h_ + rank * units_; }
  float* next_h(Index rank) const { return next_h_ + rank * units_; }
  // The current step's x * weight_x, as [rows, width].
  const float* input_sums(const StepTile& tile) const {
    return sums_at(tile.panel, first_row_ + tile.rank);
  }
  NextHidden destination(const StepTile& tile, Index panel_units) const {
    const Index first = tile.panel * panel_units;
    return {std::min(panel_units, units_ - first),
            {next_h(tile.rank) + first, units_},
            hidden_rows_.empty() ? nullptr : &hidden_rows_[tile.rank],
            first};
  }

 private:
  void start(const float* h0);
  // Multiplies the inputs of as many steps as fit a chunk. Returns the step after the last.
  Index multiply_inputs(Index step);
  void find_rows(float* hidden, Index step, Index running);
  float* sums_at(Index panel, Index row) const {
    return input_sums_.data<float>() + (panel * chunk_rows_ + row) * weight_x_.panels().width();
  }

  const Sequences& sequences_;
  const Source x_;
  const Index inputs_, units_;
  const PackedWeight& weight_x_;
  const Index chunk_rows_;
  const Block staged_x_, input_sums_, states_;
  float *h_, *next_h_;
  std::vector<Index> x_rows_;        // of the current chunk
  Index first_row_ = 0;              // of the current step, within the chunk
  std::vector<float*> hidden_rows_;  // where the current step goes in `hidden`
};

}  // namespace kernelserve
