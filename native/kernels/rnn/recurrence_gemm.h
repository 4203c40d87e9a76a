// The GEMMs of a recurrent layer, forwards and backwards: those of one step, and those of a
// chunk of many steps' rows.
//
// A panel holds all that a few units need. A worker therefore finishes those units alone, and keeps
// the same panels in its own cache from one step to the next.
#pragma once

#include "core/threads.h"
#include "kernels/gemm/panels.h"

namespace kernelserve {

constexpr Index kChunkRows = 128;  // of one task within a chunk
constexpr Index kStepRows = 64;    // of one task within a step

// Builds the primitives for the GEMMs of a step, which other calls' sequences may join.
inline void support_steps(Panels& panels, Index sequences) {
  panels.support_up_to(kStepRows, std::clamp<Index>(sequences, 1, 16));
}

// A weight, packed for one run.
class PackedWeight {
 public:
  PackedWeight(const Panels& panels, const Buffer& weight)
      : panels_(panels),
        pack_(panels.resident_pack(weight)),
        scratchpads_(panels.scratchpad_bytes()) {
    if (!pack_) pack_ = panels.pack_all(weight.data);
  }

  const Panels& panels() const { return panels_; }
  // tile[rows, width] = staged rows * one panel
  void multiply(const void* staged, Index rows, Index panel, float* tile, int worker) const {
    panels_.multiply(static_cast<const char*>(staged), rows, packed(panel), tile,
                     scratchpads_.of(worker), worker);
  }
  // Turns rows of an integer GEMM's tile into their real values.
  void dequantize(const Quantization& quantization, Index rows, Index panel, float* tile) const {
    const Index width = panels_.width();
    panels_.dequantize(quantization, nullptr, panel, packed(panel), tile, rows, width, floats(tile),
                       width);
  }

 private:
  const char* packed(Index panel) const { return pack_->data() + panel * panels_.panel_bytes(); }

  const Panels& panels_;
  std::shared_ptr<Block> pack_;
  const Scratch scratchpads_;
};

// What one task does: a panel, for some rows. In a step, the rows are ranks.
struct PanelTile {
  Index panel, row, rows;
};

// Calls body(tile, worker) on tiles of up to `most_rows` that cover a GEMM of `rows`.
// Every other step goes `backwards`, and so starts on the panels that are still in the cache.
template <class Body>
void for_each_tile(const Panels& panels, Index k, Index rows, Index most_rows, const Body& body,
                   bool backwards = false) {
  const Index blocks = ceil_div(rows, most_rows);
  const Index cost = 2 * (std::min(rows, most_rows) + 2) * k * panels.width();
  parallel_for(panels.count() * blocks, cost, [&](Index begin, Index end, int worker) {
    for (Index turn = begin; turn < end; ++turn) {
      const Index task = backwards ? begin + end - 1 - turn : turn;
      const Index row = task % blocks * most_rows;
      body(PanelTile{task / blocks, row, std::min(most_rows, rows - row)}, worker);
    }
  });
}

}  // namespace kernelserve
