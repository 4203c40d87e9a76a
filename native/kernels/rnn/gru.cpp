// The GRU, on the time loop of recurrence.h.
//
// If the reset gate comes before the GEMM, a step takes two rounds: the candidate of any unit
// then needs the reset gates of them all.
#include "kernels/rnn/recurrence.h"

namespace kernelserve {
namespace {

using namespace recurrent;

constexpr int kBiasH = RecurrentCall::kBias + 1;

// The panels of `count` of the gates r, z and n. They have enough units that even the narrowest
// GEMM has two vectors of sums.
Panels gates(const RecurrentShape& shape, bool linear_before_reset, Input weight, Index first,
             Index count) {
  const bool of_x = weight == kWeightX;
  return {of_x ? shape.x : DType::float32, gate_columns(shape, weight, first, count),
          of_x ? shape.inputs : shape.units, count * shape.units,
          count * (linear_before_reset ? 16 : 32)};
}

std::vector<Panels> rounds(const RecurrentShape& shape, bool linear_before_reset) {
  if (linear_before_reset) return {gates(shape, true, kWeightH, 0, 3)};
  return {gates(shape, false, kWeightH, 0, 2), gates(shape, false, kWeightH, 2, 1)};
}

struct Gru final : RecurrentKernel {
  Gru(const RecurrentShape& shape, GruActivations given, bool linear_before_reset, DType dtype)
      : RecurrentKernel("kernelserve:gru", shape, gates(shape, linear_before_reset, kWeightX, 0, 3),
                        rounds(shape, linear_before_reset)),
        activations(given),
        hidden(dtype) {}

  const char* run_batched(const std::vector<Member>& members) const override;

  const GruActivations activations;
  const DType hidden;
};

struct Call : RecurrentCall {
  using Layer = Gru;

  Call(const Gru& layer, Arguments& given)
      : RecurrentCall(layer, given, layer.hidden),
        activations(layer.activations),
        bias_h(layer.from_input().arrange(given.floats_or_null(kBiasH), false)) {}

  const GruActivations activations;
  const std::vector<float> bias_h;
};

// One run.
class Pass {
 public:
  Pass(const Gru& layer, const std::vector<Member>& members)
      : layer_(layer), calls_(calls_of<Call>(members)) {
    if (has_two_rounds_) weight_reset_.emplace(layer.from_hidden()[1], weights_[kWeightH]);
  }

  void run() {
    loop_.run([&](Index, Index running) { advance(running); },
              [&](Index step, Index rank) {
                const Sequence& sequence = loop_.sequences()[rank];
                calls_[sequence.call].publish(sequence, step, floats(loop_.h(rank)));
              });
  }

 private:
  void advance(Index running) {
    if (!has_two_rounds_) return round(GruPart::whole, weight_h_, loop_.h(0), running);
    round(GruPart::gates, weight_h_, loop_.h(0), running);
    round(GruPart::candidate, *weight_reset_, reset_h_.data<float>(), running);
  }

  void round(GruPart part, const PackedWeight& weight, const float* state, Index running) {
    const Index units = layer_.from_input().width() / 3;
    loop_.multiply(
        floats(state), weight, running, [&](Index owner, PanelTile tile, float* sums, int) {
          const Call& call = calls_[owner];
          const Index first = tile.panel * units;
          float* reset =
              has_two_rounds_ ? reset_h_.data<float>() + tile.row * units_ + first : nullptr;
          microkernels().gates->gru(
              {part, tile.rows, units, loop_.input_sums(tile), sums, &call.bias[3 * first],
               &call.bias_h[3 * first], loop_.h(tile.row) + first, reset,
               loop_.destination(tile, units)},
              call.activations);
        });
  }

  const Gru& layer_;
  const std::deque<Call> calls_;
  const Index units_ = layer_.shape().units;
  const bool has_two_rounds_ = layer_.from_hidden().size() == 2;

  const Arguments& weights_ = calls_[0].arguments;
  const PackedWeight weight_x_{layer_.from_input(), weights_[kWeightX]};
  const PackedWeight weight_h_{layer_.from_hidden()[0], weights_[kWeightH]};
  std::optional<PackedWeight> weight_reset_;

  TimeLoop loop_{calls_, weight_x_};
  const Block reset_h_{has_two_rounds_ ? loop_.sequences().count() * units_ * 4 : 0};  // r * h
};

const char* Gru::run_batched(const std::vector<Member>& members) const {
  Pass(*this, members).run();
  return name();
}

}  // namespace

KernelPtr make_gru(const RecurrentShape& shape, GruActivations activations,
                   bool linear_before_reset, DType hidden) {
  const SingleThreaded single_threaded;
  return std::make_shared<Gru>(shape, activations, linear_before_reset, hidden);
}

}  // namespace kernelserve
