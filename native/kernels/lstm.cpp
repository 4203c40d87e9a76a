// The LSTM: one product for the inputs of many steps, then for each step a product over the
// sequences still running and the gates. oneDNN's own primitive lacks lengths and activations.
//
// Each panel holds all four gates of a few units. A worker therefore finishes those units alone,
// and keeps the same panels in its own cache from one step to the next.
#include <cstring>

#include "core/threads.h"
#include "kernels/panels.h"
#include "kernels/sequences.h"

namespace kernelserve {
namespace {

enum Input {
  kX,
  kWeightX,
  kWeightH,
  kBias,
  kPeepholes,
  kH0,
  kC0,
  kLengths,
  kXScale,
  kXZeroPoint,
  kWeightScale
};
enum Output { kHidden, kFinalHidden, kFinalCell, kCell };

// Inputs are multiplied about this many rows at a time, so that the sums stay in the cache.
constexpr Index kChunkRows = 128;
constexpr Index kStepRows = 64;  // of one task within a step

PanelSource gate_columns(const LstmShape& shape, DType dtype) {
  return {dtype, {4 * shape.units, 1}, 1, {shape.gate_blocks.begin(), shape.gate_blocks.end()}};
}

// What a plan keeps. The hidden state is never rounded to bfloat16 between steps.
struct Layer {
  Layer(const LstmShape& lstm_shape, LstmActivations lstm_activations)
      : shape(lstm_shape),
        activations(lstm_activations),
        from_hidden(shape.x == DType::uint8 ? DType::uint8 : DType::float32,
                    gate_columns(shape, shape.weight_h), shape.units, 4 * shape.units),
        from_input(shape.x, gate_columns(shape, shape.weight_x), shape.inputs, 4 * shape.units,
                   from_hidden.width()),
        chunk_rows(std::max(kChunkRows, shape.sequences)) {
    from_input.support_up_to(kChunkRows, 1);
    from_hidden.support_up_to(std::clamp<Index>(shape.sequences, 1, kStepRows), 16);
    name =
        from_input.name(kChunkRows) + "+" + from_hidden.name(shape.sequences) + "+kernelserve:lstm";
  }

  LstmShape shape;
  LstmActivations activations;
  Panels from_hidden, from_input;
  Index chunk_rows;
  std::string name;
};

std::shared_ptr<Block> pack_of(const Panels& panels, const Buffer& weights) {
  const auto kept = panels.resident_pack(weights);
  return kept ? kept : panels.pack_all(weights.data);
}

// One run. States are kept by rank: h as [sequences, units], c as [panels, sequences, its units].
class Pass {
 public:
  Pass(const Layer& layer, Arguments& arguments, Index steps)
      : layer_(layer),
        shape_(layer.shape),
        arguments_(arguments),
        sequences_(shape_, steps,
                   arguments.has(kLengths) ? arguments[kLengths].as<Index>() : nullptr),
        steps_(steps) {}

  void run() {
    const bool packed = shape_.layout == SequenceLayout::packed;
    const Index count = (packed ? steps_ : steps_ * batch_) * units_;
    hidden_ = arguments_.allocate(kHidden, shape_.hidden, count);
    cells_ = arguments_.allocate(kCell, shape_.cell, count);
    final_hidden_ = arguments_.allocate(kFinalHidden, shape_.hidden, batch_ * units_);
    final_cell_ = arguments_.allocate(kFinalCell, shape_.cell, batch_ * units_);
    if (!packed) zero_padding();
    if (hidden_.data && hidden_.dtype == DType::float32 && !quantized_) hidden_rows_.resize(batch_);
    arrange_peepholes();
    start();

    for (Index step = 0; step < sequences_.longest();) {
      const Index end = multiply_inputs(step);
      for (Index row = 0; step < end; row += sequences_.running(step++)) advance(step, row);
    }
  }

 private:
  // A quantised zero is the zero point.
  void zero_padding() {
    for (const Target& output : {hidden_, cells_}) {
      std::uint8_t zero = 0;
      if (quantized_ && output.dtype == DType::uint8) {
        loops().convert(floats(&x_zero_point_), {DType::uint8, &zero}, 1);
      }
      for (Index rank = 0; output.data && rank < batch_; ++rank) {
        for (Index position = sequences_.length(rank); position < steps_; ++position) {
          std::memset((output + sequences_.row_at(rank, position) * units_).data, zero,
                      units_ * item_size(output.dtype));
        }
      }
    }
  }

  // Calls body(panel, its first unit, how many it has).
  template <class Body>
  void for_each_panel(const Body& body) const {
    for (Index panel = 0; panel < panels_; ++panel) {
      body(panel, panel * panel_units_, std::min(panel_units_, units_ - panel * panel_units_));
    }
  }

  void arrange_peepholes() {
    const float* given = arguments_.floats_or_null(kPeepholes);
    if (!given) return;
    peepholes_.resize(panels_ * 3 * panel_units_);
    for_each_panel([&](Index panel, Index first, Index size) {
      for (Index gate = 0; gate < 3; ++gate) {
        std::copy_n(given + gate * units_ + first, size,
                    &peepholes_[(3 * panel + gate) * panel_units_]);
      }
    });
  }

  float* cell_of(Index panel, Index rank) const {
    return cell_.data<float>() + (panel * batch_ + rank) * panel_units_;
  }

  void start() {
    const float *h0 = arguments_.floats_or_null(kH0), *c0 = arguments_.floats_or_null(kC0);
    std::memset(cell_.data(), 0, cell_.bytes());
    std::fill_n(next_h_, batch_ * units_, 0.0f);
    for (Index rank = 0; rank < batch_; ++rank) {
      const Index at = sequences_.number(rank) * units_;
      if (h0) std::copy_n(h0 + at, units_, next_h_ + rank * units_);
      if (!c0) continue;
      for_each_panel([&](Index panel, Index first, Index size) {
        std::copy_n(c0 + at + first, size, cell_of(panel, rank));
      });
    }
    publish(-1, batch_);
  }

  // Multiplies the inputs of as many steps as fit a chunk. Returns the step after the last.
  Index multiply_inputs(Index step) {
    const Panels& panels = layer_.from_input;
    const Source x = arguments_[kX].source(shape_.x);
    for (x_rows_.clear(); step < sequences_.longest(); ++step) {
      const Index running = sequences_.running(step);
      if (static_cast<Index>(x_rows_.size()) + running > layer_.chunk_rows) break;
      for (Index rank = 0; rank < running; ++rank)
        x_rows_.push_back(sequences_.row_of_step(rank, step));
    }
    const auto rows = static_cast<Index>(x_rows_.size());
    parallel_for(rows, shape_.inputs * kCostPerElement, [&](Index begin, Index end, int) {
      for (Index row = begin; row < end; ++row) {
        panels.stage(x + x_rows_[row] * shape_.inputs, {0, 1}, 1,
                     staged_x_.data() + row * panels.row_bytes(), nullptr);
      }
    });
    parallel_for(panels_, 2 * (rows + 4) * shape_.inputs * width_,
                 [&](Index begin, Index end, int worker) {
                   for (Index panel = begin; panel < end; ++panel) {
                     multiply(panels, staged_x_.data(), rows, *weight_x_, panel,
                              input_sums(panel, 0), worker);
                   }
                 });
    return step;
  }

  float* input_sums(Index panel, Index row) const {
    return input_sums_.data<float>() + (panel * layer_.chunk_rows + row) * width_;
  }

  void multiply(const Panels& panels, const char* staged, Index rows, const Block& weights,
                Index panel, float* tile, int worker) const {
    const char* packed = weights.data() + panel * panels.panel_bytes();
    panels.multiply(staged, rows, packed, tile, scratchpads_.of(worker), worker);
    if (!quantized_) return;
    panels.dequantize(quantization_, nullptr, panel, packed, tile, rows, width_, floats(tile),
                      width_);
  }

  // `row` is where the step's inputs start within the chunk.
  void advance(Index step, Index row) {
    const Index running = sequences_.running(step), blocks = ceil_div(running, kStepRows);
    for (Index rank = 0; !hidden_rows_.empty() && rank < running; ++rank) {
      hidden_rows_[rank] =
          static_cast<float*>(hidden_.data) + sequences_.row_of_step(rank, step) * units_;
    }
    const Index cost = 2 * (std::min(running, kStepRows) + 2) * units_ * width_;
    parallel_for(panels_ * blocks, cost, [&](Index begin, Index end, int worker) {
      for (Index task = begin; task < end; ++task) {
        const Index rank = task % blocks * kStepRows;
        advance_tile(task / blocks, rank, std::min(kStepRows, running - rank), row, worker);
      }
    });
    publish(step, running);
  }

  void advance_tile(Index panel, Index rank, Index rows, Index row, int worker) const {
    const Panels& panels = layer_.from_hidden;
    float *tile = tiles_.of<float>(worker), *planes = tile + rows * width_;
    const char* h = quantized_ ? staged_h_.data() : reinterpret_cast<const char*>(h_);
    multiply(panels, h + rank * panels.row_bytes(), rows, *weight_h_, panel, tile, worker);
    const Index first = panel * panel_units_;
    loops().lstm_cell({rows,
                       panel_units_,
                       input_sums(panel, row + rank),
                       tile,
                       &bias_[panel * width_],
                       peepholes_.empty() ? nullptr : &peepholes_[3 * panel * panel_units_],
                       cell_of(panel, rank),
                       planes,
                       std::min(panel_units_, units_ - first),
                       {next_h_ + rank * units_ + first, units_},
                       hidden_rows_.empty() ? nullptr : &hidden_rows_[rank],
                       first},
                      layer_.activations);
  }

  // Makes the state after a step (-1 for the initial one) current, and writes it to the outputs.
  void publish(Index step, Index running) {
    std::swap(h_, next_h_);
    for (Index rank = 0; rank < running; ++rank) {
      const Source h = quantized_ ? quantize(rank) : floats(h_ + rank * units_);
      if (step >= 0)
        write(h, rank, hidden_rows_.empty() ? hidden_ : Target{}, cells_,
              sequences_.row_of_step(rank, step));
      if (step + 1 == sequences_.length(rank)) {
        write(h, rank, final_hidden_, final_cell_, sequences_.number(rank));
      }
    }
  }

  // Rounds a row of h as x was rounded, for the next step. Returns it as the outputs want it.
  Source quantize(Index rank) {
    const Loops& vector = loops();
    float* h = h_ + rank * units_;
    const Target bytes{DType::uint8, next_h_};  // free until the next step
    const auto apply = [&](Function function, const float& operand) {
      vector.binary(function, {h, units_}, {&operand, 1}, h, units_);
    };
    apply(Function::divide, x_scale_);
    vector.unary(Function::round, h, h, units_);
    apply(Function::add, x_zero_point_);
    vector.convert(floats(h), bytes, units_);
    const Panels& panels = layer_.from_hidden;
    panels.stage(bytes, {0, 1}, 1, staged_h_.data() + rank * panels.row_bytes(), nullptr);
    if (shape_.hidden == DType::uint8) return bytes;
    vector.convert(bytes, floats(h), units_);
    apply(Function::subtract, x_zero_point_);
    apply(Function::multiply, x_scale_);
    return floats(h);
  }

  void write(Source h, Index rank, Target hidden, Target cell, Index row) const {
    if (hidden.data) loops().convert(h, hidden + row * units_, units_);
    if (!cell.data) return;
    for_each_panel([&](Index panel, Index first, Index size) {
      loops().convert(floats(cell_of(panel, rank)), cell + (row * units_ + first), size);
    });
  }

  const Layer& layer_;
  const LstmShape& shape_;
  Arguments& arguments_;
  const Sequences sequences_;
  const Index steps_, batch_ = shape_.sequences, units_ = shape_.units;
  const Index panels_ = layer_.from_hidden.count(), width_ = layer_.from_hidden.width();
  const Index panel_units_ = width_ / 4;

  const std::shared_ptr<Block> weight_x_ = pack_of(layer_.from_input, arguments_[kWeightX]);
  const std::shared_ptr<Block> weight_h_ = pack_of(layer_.from_hidden, arguments_[kWeightH]);
  const std::vector<float> bias_ =
      layer_.from_hidden.arrange(arguments_.floats_or_null(kBias), false);
  std::vector<float> peepholes_;

  const bool quantized_ = layer_.from_hidden.is_integer();
  const float x_scale_ = arguments_.scalar_or(kXScale, 1);
  const float x_zero_point_ = arguments_.scalar_or(kXZeroPoint, 0);
  const Quantization quantization_ = layer_.from_hidden.quantization(
      x_scale_, x_zero_point_, arguments_.has(kWeightScale) ? &arguments_[kWeightScale] : nullptr,
      nullptr);

  const Block staged_x_{layer_.chunk_rows * layer_.from_input.row_bytes()};
  const Block input_sums_{layer_.chunk_rows * panels_ * width_ * 4};
  const Block states_{2 * round_up(batch_ * units_ * 4, kCacheLine)};
  const Block staged_h_{quantized_ ? batch_ * layer_.from_hidden.row_bytes() : 0};
  const Block cell_{panels_ * batch_ * panel_units_ * 4};
  const Scratch tiles_{2 * std::min(batch_, kStepRows) * width_ * 4};
  const Scratch scratchpads_{
      std::max(layer_.from_input.scratchpad_bytes(), layer_.from_hidden.scratchpad_bytes())};
  float *h_ = states_.data<float>(), *next_h_ = h_ + states_.bytes() / 8;
  // Where the current step goes in `hidden`, if the workers can write it there themselves.
  std::vector<float*> hidden_rows_;
  std::vector<Index> x_rows_;  // of the current chunk
  Target hidden_{}, cells_{}, final_hidden_{}, final_cell_{};
};

class Lstm final : public Kernel {
 public:
  Lstm(const LstmShape& shape, LstmActivations activations) : layer_(shape, activations) {}

  void prepare(const Arguments& arguments) const override {
    layer_.from_input.resident_pack(arguments[kWeightX]);
    layer_.from_hidden.resident_pack(arguments[kWeightH]);
  }

  const char* run(Arguments& arguments) const override {
    const LstmShape& shape = layer_.shape;
    const Index x_rows = arguments[kX].bytes / (shape.inputs * item_size(shape.x));
    Pass(layer_, arguments, shape.steps.value_or(x_rows)).run();
    return layer_.name.c_str();
  }

  Index scratch_bytes() const override {
    const Index per_row = layer_.from_input.row_bytes() + 32 * layer_.shape.units + 32;
    return layer_.chunk_rows * per_row + layer_.from_input.pack_bytes() +
           layer_.from_hidden.pack_bytes();
  }
  Index held_bytes() const override {
    return layer_.from_input.held_bytes() + layer_.from_hidden.held_bytes();
  }

 private:
  Layer layer_;
};

}  // namespace

KernelPtr make_lstm(const LstmShape& shape, LstmActivations activations) {
  const SingleThreaded single_threaded;
  return std::make_shared<Lstm>(shape, activations);
}

}  // namespace kernelserve
