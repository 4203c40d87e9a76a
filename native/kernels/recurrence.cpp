#include "kernels/recurrence.h"

namespace kernelserve {
namespace {

std::shared_ptr<Block> pack_of(const Panels& panels, const Buffer& weight) {
  const auto kept = panels.resident_pack(weight);
  return kept ? kept : panels.pack_all(weight.data);
}

}  // namespace

PackedWeight::PackedWeight(const Panels& panels, const Buffer& weight, Quantization quantization)
    : panels_(panels),
      pack_(pack_of(panels, weight)),
      quantization_(std::move(quantization)),
      scratchpads_(panels.scratchpad_bytes()) {}

void PackedWeight::multiply(const void* staged, Index rows, Index panel, float* tile,
                            int worker) const {
  const char* packed = pack_->data() + panel * panels_.panel_bytes();
  panels_.multiply(static_cast<const char*>(staged), rows, packed, tile, scratchpads_.of(worker),
                   worker);
  if (!panels_.is_integer()) return;
  const Index width = panels_.width();
  panels_.dequantize(quantization_, nullptr, panel, packed, tile, rows, width, floats(tile), width);
}

TimeLoop::TimeLoop(const Sequences& sequences, Source x, Index inputs, Index units,
                   const PackedWeight& weight_x)
    : sequences_(sequences),
      x_(x),
      inputs_(inputs),
      units_(units),
      weight_x_(weight_x),
      chunk_rows_(std::max(kChunkRows, sequences.count())),
      staged_x_(chunk_rows_ * weight_x.panels().row_bytes()),
      input_sums_(chunk_rows_ * weight_x.panels().count() * weight_x.panels().width() * 4),
      states_(2 * round_up(sequences.count() * units * 4, kCacheLine)),
      h_(states_.data<float>()),
      next_h_(h_ + states_.bytes() / 8) {}

Index TimeLoop::scratch_bytes(const Panels& from_input, Index sequences, Index units) {
  const Index sums = from_input.count() * from_input.width() * 4, bookkeeping = 64;
  return std::max(kChunkRows, sequences) *
         (from_input.row_bytes() + sums + 16 * units + bookkeeping);
}

void TimeLoop::start(const float* h0) {
  if (!h0) std::fill_n(h_, sequences_.count() * units_, 0.0f);
  for (Index rank = 0; h0 && rank < sequences_.count(); ++rank) {
    std::copy_n(h0 + sequences_.number(rank) * units_, units_, h(rank));
  }
}

Index TimeLoop::multiply_inputs(Index step) {
  const Panels& panels = weight_x_.panels();
  for (x_rows_.clear(); step < sequences_.longest(); ++step) {
    const Index running = sequences_.running(step);
    if (static_cast<Index>(x_rows_.size()) + running > chunk_rows_) break;
    for (Index rank = 0; rank < running; ++rank) {
      x_rows_.push_back(sequences_.row_of_step(rank, step));
    }
  }
  const auto rows = static_cast<Index>(x_rows_.size());
  const auto staged = [&](Index row) { return staged_x_.data() + row * panels.row_bytes(); };
  parallel_for(rows, inputs_ * kCostPerElement, [&](Index begin, Index end, int) {
    for (Index row = begin; row < end; ++row) {
      panels.stage(x_ + x_rows_[row] * inputs_, {0, 1}, 1, staged(row), nullptr);
    }
  });
  const Index blocks = ceil_div(rows, kChunkRows);
  const Index cost = 2 * (std::min(rows, kChunkRows) + 4) * inputs_ * panels.width();
  parallel_for(panels.count() * blocks, cost, [&](Index begin, Index end, int worker) {
    for (Index task = begin; task < end; ++task) {
      const Index panel = task / blocks, row = task % blocks * kChunkRows;
      weight_x_.multiply(staged(row), std::min(kChunkRows, rows - row), panel, sums_at(panel, row),
                         worker);
    }
  });
  return step;
}

void TimeLoop::find_rows(float* hidden, Index step, Index running) {
  hidden_rows_.resize(running);
  for (Index rank = 0; rank < running; ++rank) {
    hidden_rows_[rank] = hidden + sequences_.row_of_step(rank, step) * units_;
  }
}

}  // namespace kernelserve
