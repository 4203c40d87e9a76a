// The GRU, on the time loop of recurrence.h.
//
// If the reset gate comes before the product, a step takes two rounds: the candidate of any unit
// then needs the reset gates of them all.
#include "kernels/gru.h"

#include "kernels/recurrence.h"

namespace kernelserve {
namespace {

enum Input { kX, kWeightX, kWeightH, kBias, kBiasH, kH0, kLengths };
enum Output { kHidden, kFinalHidden };

// What a plan keeps.
struct Layer {
  Layer(const GruShape& gru_shape, GruActivations gru_activations)
      : shape(gru_shape),
        activations(gru_activations),
        panel_units(shape.linear_before_reset ? 16 : 32),
        from_input(gates(shape.x, shape.weight_x, shape.inputs, 0, 3)),
        from_hidden(gates(DType::float32, shape.weight_h, shape.units, 0,
                          shape.linear_before_reset ? 3 : 2)) {
    from_input.support_up_to(kChunkRows, 1);
    support_steps(from_hidden, shape.sequences);
    if (!shape.linear_before_reset) {
      from_reset = gates(DType::float32, shape.weight_h, shape.units, 2, 1);
      support_steps(*from_reset, shape.sequences);
    }
    name =
        from_input.name(kChunkRows) + "+" + from_hidden.name(shape.sequences) + "+kernelserve:gru";
  }

  // The panels of `count` of the gates r, z and n.
  Panels gates(DType rows, DType weight, Index depth, Index first, Index count) const {
    const auto blocks = shape.gate_blocks.begin() + first;
    return {rows, gate_columns(weight, 3, shape.units, {blocks, blocks + count}), depth,
            count * shape.units, count * panel_units};
  }

  GruShape shape;
  GruActivations activations;
  Index panel_units;  // enough that even the narrowest product has two vectors of sums
  Panels from_input, from_hidden;
  std::optional<Panels> from_reset;  // the candidate's, if they are not among from_hidden
  std::string name;
};

// One run.
class Pass {
 public:
  Pass(const Layer& layer, Arguments& arguments, Index steps)
      : layer_(layer),
        shape_(layer.shape),
        arguments_(arguments),
        sequences_(shape_.layout, shape_.sequences, steps, shape_.reverse,
                   arguments.has(kLengths) ? arguments[kLengths].as<Index>() : nullptr) {
    if (layer.from_reset) weight_reset_.emplace(*layer.from_reset, arguments[kWeightH]);
  }

  void run() {
    const Target hidden = arguments_.allocate(kHidden, shape_.hidden, sequences_.rows() * units_);
    const Target last = arguments_.allocate(kFinalHidden, shape_.hidden, batch_ * units_);
    sequences_.fill_padding(hidden, units_, 0);
    float* direct = floats_for(hidden, nullptr);

    const auto publish = [&](Index step, Index running) {
      for (Index rank = 0; rank < running; ++rank) {
        const auto write = [&](Target output, Index row) {
          if (output.data) loops().convert(floats(loop_.h(rank)), output + row * units_, units_);
        };
        if (step >= 0 && !direct) write(hidden, sequences_.row_of_step(rank, step));
        if (step + 1 == sequences_.length(rank)) write(last, sequences_.number(rank));
      }
    };
    loop_.run(
        arguments_.floats_or_null(kH0), direct, [&](Index running) { advance(running); }, publish);
  }

 private:
  void advance(Index running) const {
    if (!weight_reset_) return round(GruPart::whole, weight_h_, loop_.h(0), running);
    round(GruPart::gates, weight_h_, loop_.h(0), running);
    round(GruPart::candidate, *weight_reset_, reset_h_.data<float>(), running);
  }

  void round(GruPart part, const PackedWeight& weight, const float* state, Index running) const {
    const Index units = layer_.panel_units;
    for_each_tile(weight.panels(), units_, running, [&](const StepTile& tile, int worker) {
      float* sums = tiles_.of<float>(worker);
      weight.multiply(state + tile.rank * units_, tile.rows, tile.panel, sums, worker);
      const Index first = tile.panel * units;
      float* reset = weight_reset_ ? reset_h_.data<float>() + tile.rank * units_ + first : nullptr;
      loops().gru_cell(
          {part, tile.rows, units, loop_.input_sums(tile), sums, &bias_[3 * first],
           &bias_h_[3 * first], loop_.h(tile.rank) + first, reset, loop_.destination(tile, units)},
          layer_.activations);
    });
  }

  std::vector<float> arranged(Input bias) const {
    return layer_.from_input.arrange(arguments_.floats_or_null(bias), false);
  }

  const Layer& layer_;
  const GruShape& shape_;
  Arguments& arguments_;
  const Sequences sequences_;
  const Index batch_ = shape_.sequences, units_ = shape_.units;

  const PackedWeight weight_x_{layer_.from_input, arguments_[kWeightX]};
  const PackedWeight weight_h_{layer_.from_hidden, arguments_[kWeightH]};
  std::optional<PackedWeight> weight_reset_;
  const std::vector<float> bias_ = arranged(kBias), bias_h_ = arranged(kBiasH);

  TimeLoop loop_{sequences_, arguments_[kX].source(shape_.x), shape_.inputs, units_, weight_x_};
  const Block reset_h_{layer_.from_reset ? batch_ * units_ * 4 : 0};  // r * h, by rank
  const Scratch tiles_{std::min(batch_, kStepRows) * layer_.from_hidden.width() * 4};
};

class Gru final : public Kernel {
 public:
  Gru(const GruShape& shape, GruActivations activations) : layer_(shape, activations) {}

  void prepare(const Arguments& arguments) const override {
    layer_.from_input.resident_pack(arguments[kWeightX]);
    layer_.from_hidden.resident_pack(arguments[kWeightH]);
    if (layer_.from_reset) layer_.from_reset->resident_pack(arguments[kWeightH]);
  }

  const char* run(Arguments& arguments) const override {
    const GruShape& shape = layer_.shape;
    const Index x_rows = arguments[kX].bytes / (shape.inputs * item_size(shape.x));
    Pass(layer_, arguments, shape.steps.value_or(x_rows)).run();
    return layer_.name.c_str();
  }

  Index scratch_bytes() const override {
    return TimeLoop::scratch_bytes(layer_.from_input, layer_.shape.sequences, layer_.shape.units) +
           total(&Panels::pack_bytes);
  }
  Index held_bytes() const override { return total(&Panels::held_bytes); }

 private:
  Index total(Index (Panels::*bytes)() const) const {
    return (layer_.from_input.*bytes)() + (layer_.from_hidden.*bytes)() +
           (layer_.from_reset ? (*layer_.from_reset.*bytes)() : 0);
  }

  Layer layer_;
};

}  // namespace

KernelPtr make_gru(const GruShape& shape, GruActivations activations) {
  const SingleThreaded single_threaded;
  return std::make_shared<Gru>(shape, activations);
}

}  // namespace kernelserve
