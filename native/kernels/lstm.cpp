// The LSTM, on the time loop of recurrence.h.
#include <cstring>

#include "kernels/recurrence.h"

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

PanelSource all_gates(const LstmShape& shape, DType dtype) {
  return gate_columns(dtype, 4, shape.units, {shape.gate_blocks.begin(), shape.gate_blocks.end()});
}

// What a plan keeps. The hidden state is never rounded to bfloat16 between steps.
struct Layer {
  Layer(const LstmShape& lstm_shape, LstmActivations lstm_activations)
      : shape(lstm_shape),
        activations(lstm_activations),
        from_hidden(shape.x == DType::uint8 ? DType::uint8 : DType::float32,
                    all_gates(shape, shape.weight_h), shape.units, 4 * shape.units),
        from_input(shape.x, all_gates(shape, shape.weight_x), shape.inputs, 4 * shape.units,
                   from_hidden.width()) {
    from_input.support_up_to(kChunkRows, 1);
    support_steps(from_hidden, shape.sequences);
    name =
        from_input.name(kChunkRows) + "+" + from_hidden.name(shape.sequences) + "+kernelserve:lstm";
  }

  LstmShape shape;
  LstmActivations activations;
  Panels from_hidden, from_input;
  std::string name;
};

// One run. c is kept by rank, as [panels, sequences, its units].
class Pass {
 public:
  Pass(const Layer& layer, Arguments& arguments, Index steps)
      : layer_(layer),
        shape_(layer.shape),
        arguments_(arguments),
        sequences_(shape_.layout, shape_.sequences, steps, shape_.reverse,
                   arguments.has(kLengths) ? arguments[kLengths].as<Index>() : nullptr) {}

  void run() {
    const Index count = sequences_.rows() * units_;
    hidden_ = arguments_.allocate(kHidden, shape_.hidden, count);
    cells_ = arguments_.allocate(kCell, shape_.cell, count);
    final_hidden_ = arguments_.allocate(kFinalHidden, shape_.hidden, batch_ * units_);
    final_cell_ = arguments_.allocate(kFinalCell, shape_.cell, batch_ * units_);
    zero_padding();
    arrange_peepholes();
    start_cells();

    float* direct = quantized_ ? nullptr : floats_for(hidden_, nullptr);
    loop_.run(
        arguments_.floats_or_null(kH0), direct, [&](Index running) { advance(running); },
        [&](Index step, Index running) { publish(step, running, direct ? Target{} : hidden_); });
  }

 private:
  // A quantised zero is the zero point.
  void zero_padding() {
    for (const Target& output : {hidden_, cells_}) {
      std::uint8_t zero = 0;
      if (quantized_ && output.dtype == DType::uint8) {
        loops().convert(floats(&x_zero_point_), {DType::uint8, &zero}, 1);
      }
      sequences_.fill_padding(output, units_, zero);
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

  void start_cells() {
    const float* c0 = arguments_.floats_or_null(kC0);
    std::memset(cell_.data(), 0, cell_.bytes());
    for (Index rank = 0; c0 && rank < batch_; ++rank) {
      for_each_panel([&](Index panel, Index first, Index size) {
        std::copy_n(c0 + sequences_.number(rank) * units_ + first, size, cell_of(panel, rank));
      });
    }
  }

  void advance(Index running) const {
    const Panels& panels = layer_.from_hidden;
    const char* h = quantized_ ? staged_h_.data() : reinterpret_cast<const char*>(loop_.h(0));
    for_each_tile(panels, units_, running, [&](const StepTile& tile, int worker) {
      const auto [panel, rank, rows] = tile;
      float *sums = tiles_.of<float>(worker), *planes = sums + rows * width_;
      weight_h_.multiply(h + rank * panels.row_bytes(), rows, panel, sums, worker);
      loops().lstm_cell({rows, panel_units_, loop_.input_sums(tile), sums, &bias_[panel * width_],
                         peepholes_.empty() ? nullptr : &peepholes_[3 * panel * panel_units_],
                         cell_of(panel, rank), planes, loop_.destination(tile, panel_units_)},
                        layer_.activations);
    });
  }

  // Writes the state after a step (-1 for the initial one) to the outputs.
  void publish(Index step, Index running, Target hidden) {
    for (Index rank = 0; rank < running; ++rank) {
      const Source h = quantized_ ? quantize(rank) : floats(loop_.h(rank));
      if (step >= 0) write(h, rank, hidden, cells_, sequences_.row_of_step(rank, step));
      if (step + 1 == sequences_.length(rank)) {
        write(h, rank, final_hidden_, final_cell_, sequences_.number(rank));
      }
    }
  }

  // Rounds a row of h as x was rounded, for the next step. Returns it as the outputs want it.
  Source quantize(Index rank) {
    const Loops& vector = loops();
    float* h = loop_.h(rank);
    const Target bytes{DType::uint8, loop_.next_h(0)};  // free until the next step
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
  const Index batch_ = shape_.sequences, units_ = shape_.units;
  const Index panels_ = layer_.from_hidden.count(), width_ = layer_.from_hidden.width();
  const Index panel_units_ = width_ / 4;

  const std::vector<float> bias_ =
      layer_.from_hidden.arrange(arguments_.floats_or_null(kBias), false);
  std::vector<float> peepholes_;

  const bool quantized_ = layer_.from_hidden.is_integer();
  const float x_scale_ = arguments_.scalar_or(kXScale, 1);
  const float x_zero_point_ = arguments_.scalar_or(kXZeroPoint, 0);
  const Quantization quantization_ = layer_.from_hidden.quantization(
      x_scale_, x_zero_point_, arguments_.has(kWeightScale) ? &arguments_[kWeightScale] : nullptr,
      nullptr);
  const PackedWeight weight_x_{layer_.from_input, arguments_[kWeightX], quantization_};
  const PackedWeight weight_h_{layer_.from_hidden, arguments_[kWeightH], quantization_};

  TimeLoop loop_{sequences_, arguments_[kX].source(shape_.x), shape_.inputs, units_, weight_x_};
  const Block staged_h_{quantized_ ? batch_ * layer_.from_hidden.row_bytes() : 0};
  const Block cell_{panels_ * batch_ * panel_units_ * 4};
  const Scratch tiles_{2 * std::min(batch_, kStepRows) * width_ * 4};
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
    return TimeLoop::scratch_bytes(layer_.from_input, layer_.shape.sequences, layer_.shape.units) +
           layer_.from_input.pack_bytes() + layer_.from_hidden.pack_bytes();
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
