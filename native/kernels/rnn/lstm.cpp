// The LSTM, on the time loop of recurrence.h. The hidden state is never rounded to bfloat16 between
// steps.
#include <cstring>

#include "kernels/rnn/recurrence.h"

namespace kernelserve {
namespace {

using namespace recurrent;

enum OwnInput { kC0 = RecurrentCall::kBias + 1, kPeepholes, kXScale, kXZeroPoint, kWeightScale };
enum OwnOutput { kCell = RecurrentCall::kHidden + 2, kFinalCell, kTape };

struct Lstm final : RecurrentKernel {
  Lstm(const RecurrentShape& shape, const Panels& of_hidden, LstmActivations given, DType h,
       DType c)
      : RecurrentKernel("kernelserve:lstm", shape,
                        {shape.x, gate_columns(shape, kWeightX, 0, 4), shape.inputs,
                         4 * shape.units, of_hidden.width()},
                        {of_hidden}),
        activations(given),
        hidden(h),
        cell(c) {}

  const char* run_batched(const std::vector<Member>& members) const override;

  Index panel_units() const { return from_input().width() / 4; }
  // Calls body(panel, its first unit, how many it has).
  template <class Body>
  void for_each_panel(const Body& body) const {
    const Index most = panel_units();
    for (Index panel = 0; panel < from_input().count(); ++panel) {
      body(panel, panel * most, std::min(most, shape().units - panel * most));
    }
  }

  const LstmActivations activations;
  const DType hidden, cell;
};

// A quantised zero is the zero point.
std::uint8_t zero_of_hidden(const Lstm& layer, const Arguments& arguments) {
  std::uint8_t zero = 0;
  if (layer.hidden == DType::uint8 && arguments.has(kXZeroPoint)) {
    microkernels().convert(arguments[kXZeroPoint].source(DType::float32), {DType::uint8, &zero}, 1);
  }
  return zero;
}

// The peepholes, as [panels, 3, a panel's units].
std::vector<float> arrange_peepholes(const Lstm& layer, const float* given) {
  if (!given) return {};
  std::vector<float> arranged(layer.from_input().count() * 3 * layer.panel_units());
  layer.for_each_panel([&](Index panel, Index first, Index size) {
    for (Index gate = 0; gate < 3; ++gate) {
      std::copy_n(given + gate * layer.shape().units + first, size,
                  &arranged[(3 * panel + gate) * layer.panel_units()]);
    }
  });
  return arranged;
}

struct Call : RecurrentCall {
  using Layer = Lstm;

  Call(const Lstm& own, Arguments& given)
      : RecurrentCall(own, given, own.hidden, zero_of_hidden(own, given)), layer(own) {}

  const Lstm& layer;
  const std::vector<float> peepholes =
      arrange_peepholes(layer, arguments.floats_or_null(kPeepholes));
  const float x_scale = arguments.scalar_or(kXScale, 1);
  const float x_zero_point = arguments.scalar_or(kXZeroPoint, 0);
  const Quantization quantization = layer.from_hidden()[0].quantization(
      x_scale, x_zero_point, arguments.has(kWeightScale) ? &arguments[kWeightScale] : nullptr,
      nullptr);
  const StateOutputs cell = allocate(kCell, layer.cell, 0);
  const Index tape_width = kTapeBlocks * shape.units;
  float* const tape =
      floats_for(arguments.allocate(kTape, DType::float32, batch.rows() * tape_width), nullptr);
};

// One run. c is kept by rank, as [panels, sequences, its units].
class Pass {
 public:
  Pass(const Lstm& layer, const std::vector<Member>& members)
      : layer_(layer), calls_(calls_of<Call>(members)) {}

  void run() {
    start_cells();
    loop_.run([&](Index step, Index running) { advance(step, running); },
              [&](Index step, Index rank) { publish(step, rank); });
  }

 private:
  const Call& call_of(Index rank) const { return calls_[sequences_[rank].call]; }
  Target quantized_h(Index rank) const {
    return {DType::uint8, quantized_h_.data() + rank * units_};
  }
  float* cell_of(Index panel, Index rank) const {
    return cell_.data<float>() + (panel * sequences_.count() + rank) * panel_units_;
  }

  void start_cells() {
    std::memset(cell_.data(), 0, cell_.bytes());
    for (Index rank = 0; rank < sequences_.count(); ++rank) {
      const float* c0 = call_of(rank).arguments.floats_or_null(kC0);
      if (!c0) continue;
      layer_.for_each_panel([&](Index panel, Index first, Index size) {
        std::copy_n(c0 + sequences_[rank].number * units_ + first, size, cell_of(panel, rank));
      });
    }
  }

  void advance(Index step, Index running) {
    for (Index rank = 0; rank < running; ++rank) {
      const Call& call = call_of(rank);
      if (call.tape) tape_rows_[rank] = call.tape + sequences_[rank].row(step) * call.tape_width;
    }
    const Source h = quantized_ ? quantized_h(0) : floats(loop_.h(0));
    loop_.multiply(h, weight_h_, running, [&](Index call, PanelTile tile, float* sums, int worker) {
      finish(calls_[call], tile, sums, worker);
    });
  }

  void finish(const Call& call, const PanelTile& tile, float* sums, int worker) const {
    const auto [panel, rank, rows] = tile;
    const Index first = panel * panel_units_;
    if (quantized_) {
      weight_x_.dequantize(call.quantization, rows, panel, loop_.input_sums(tile));
      weight_h_.dequantize(call.quantization, rows, panel, sums);
    }
    microkernels().gates->lstm(
        {rows, panel_units_, loop_.input_sums(tile), sums, &call.bias[4 * first],
         call.peepholes.empty() ? nullptr : &call.peepholes[3 * first], cell_of(panel, rank),
         planes_.of<float>(worker), loop_.destination(tile, panel_units_),
         ScatteredRows{call.tape ? &tape_rows_[rank] : nullptr, first}},
        call.layer.activations);
  }

  void publish(Index step, Index rank) {
    const Call& call = call_of(rank);
    call.publish(sequences_[rank], step, quantized_ ? quantize(call, rank) : floats(loop_.h(rank)));
    call.cell.publish(sequences_[rank], step, [&](Target to) {
      layer_.for_each_panel([&](Index panel, Index first, Index size) {
        microkernels().convert(floats(cell_of(panel, rank)), to + first, size);
      });
    });
  }

  // Quantises a row of h as x was quantised, for the next step. Returns it as the outputs want it.
  Source quantize(const Call& call, Index rank) {
    const Microkernels& vector = microkernels();
    float* h = loop_.h(rank);
    const Target bytes = quantized_h(rank);
    const auto apply = [&](Function function, const float& operand) {
      vector.binary(function, {h, units_}, {&operand, 1}, h, units_);
    };
    apply(Function::divide, call.x_scale);
    vector.unary(Function::round, h, h, units_);
    apply(Function::add, call.x_zero_point);
    vector.convert(floats(h), bytes, units_);
    if (call.layer.hidden == DType::uint8) return bytes;
    vector.convert(bytes, floats(h), units_);
    apply(Function::subtract, call.x_zero_point);
    apply(Function::multiply, call.x_scale);
    return floats(h);
  }

  const Lstm& layer_;
  const std::deque<Call> calls_;
  const Panels& panels_ = layer_.from_hidden()[0];
  const Index units_ = layer_.shape().units, panel_units_ = layer_.panel_units();
  const bool quantized_ = panels_.is_integer();

  const PackedWeight weight_x_{layer_.from_input(), calls_[0].arguments[kWeightX]};
  const PackedWeight weight_h_{panels_, calls_[0].arguments[kWeightH]};

  TimeLoop loop_{calls_, weight_x_};
  const Sequences& sequences_ = loop_.sequences();
  const Block quantized_h_{quantized_ ? sequences_.count() * units_ : 0};
  const Block cell_{panels_.count() * sequences_.count() * panel_units_ * 4};
  const Scratch planes_{std::min(sequences_.count(), kStepRows) * panels_.width() * 4};
  std::vector<float*> tape_rows_ = std::vector<float*>(sequences_.count());  // of the current step
};

const char* Lstm::run_batched(const std::vector<Member>& members) const {
  Pass(*this, members).run();
  return name();
}

}  // namespace

KernelPtr make_lstm(const RecurrentShape& shape, LstmActivations activations, DType hidden,
                    DType cell) {
  const SingleThreaded single_threaded;
  const Panels from_hidden(shape.x == DType::uint8 ? DType::uint8 : DType::float32,
                           gate_columns(shape, kWeightH, 0, 4), shape.units, 4 * shape.units);
  return std::make_shared<Lstm>(shape, from_hidden, activations, hidden, cell);
}

}  // namespace kernelserve
