#include "kernels/rnn/recurrence.h"

#include <tuple>

namespace kernelserve {
namespace {

using namespace recurrent;

Sequences sequences_of(const std::vector<const RecurrentCall*>& calls) {
  std::vector<const Batch*> batches;
  for (const RecurrentCall* call : calls) batches.push_back(&call->batch);
  return Sequences(batches);
}

}  // namespace

RecurrentKernel::RecurrentKernel(const char* name, const RecurrentShape& shape, Panels from_input,
                                 std::vector<Panels> from_hidden)
    : shape_(shape), from_input_(std::move(from_input)), from_hidden_(std::move(from_hidden)) {
  from_input_.support_up_to(kChunkRows, 1);
  for (Panels& panels : from_hidden_) support_steps(panels, shape.sequences);
  const std::string of_input = from_input_.name(kChunkRows) + "+";
  name_ = from_hidden_[0].name(shape.sequences) + "+" + name;
  if (name_.find(of_input) == std::string::npos) name_ = of_input + name_;
}

void RecurrentKernel::prepare(const Arguments& arguments) const {
  from_input_.resident_pack(arguments[kWeightX]);
  for (const Panels& panels : from_hidden_) panels.resident_pack(arguments[kWeightH]);
}

const void* RecurrentKernel::shared_weight(const Arguments& arguments) const {
  return arguments[kWeightX].resident ? arguments[kWeightH].resident : nullptr;
}

bool RecurrentKernel::can_batch_with(const Arguments& arguments, const Member& other) const {
  const auto products = [](const RecurrentKernel& kernel, const Arguments& given) {
    const RecurrentShape& shape = kernel.shape_;
    return std::make_tuple(given[kWeightX].resident, kernel.from_hidden_.size(), shape.inputs,
                           shape.units, std::cref(shape.gate_blocks), shape.x, shape.weight_x,
                           shape.weight_h, shape.precision);
  };
  const auto* layer = dynamic_cast<const RecurrentKernel*>(other.kernel);
  // A call with bad lengths fails by itself, and leaves the others together.
  return layer && products(*this, arguments) == products(*layer, *other.arguments) &&
         !Batch(shape_, arguments).mistake() && !Batch(layer->shape_, *other.arguments).mistake();
}

const char* RecurrentKernel::run(Arguments& arguments) const {
  return run_batched({{this, &arguments}});
}

Index RecurrentKernel::scratch_bytes() const {
  const Index sums = from_input_.count() * from_input_.width() * 4, bookkeeping = 64;
  Index bytes = std::max(kChunkRows, shape_.sequences) *
                (from_input_.row_bytes() + sums + 16 * shape_.units + bookkeeping);
  for (const Panels& panels : from_hidden_) bytes += panels.pack_bytes();
  return bytes + from_input_.pack_bytes();
}

Index RecurrentKernel::held_bytes() const {
  Index bytes = from_input_.held_bytes();
  for (const Panels& panels : from_hidden_) bytes += panels.held_bytes();
  return bytes;
}

RecurrentCall::RecurrentCall(const RecurrentKernel& kernel, Arguments& given, DType hidden_dtype,
                             std::uint8_t zero)
    : shape(kernel.shape()),
      arguments(given),
      batch(Batch::checked(shape, given)),
      bias(kernel.from_input().arrange(given.floats_or_null(kBias), false)),
      hidden(allocate(kHidden, hidden_dtype, zero)) {
  if (hidden_dtype == DType::float32 && !kernel.from_input().is_integer()) {
    direct_hidden = static_cast<float*>(std::exchange(hidden.every.data, nullptr));
  }
}

StateOutputs RecurrentCall::allocate(int output, DType dtype, std::uint8_t zero) const {
  const Target every = arguments.allocate(output, dtype, batch.rows() * shape.units);
  batch.fill_padding(every, shape.units, zero);
  return {every, arguments.allocate(output + 1, dtype, shape.sequences * shape.units), shape.units};
}

TimeLoop::TimeLoop(Calls calls, const PackedWeight& weight_x)
    : calls_(std::move(calls)),
      sequences_(sequences_of(calls_)),
      inputs_(calls_[0]->shape.inputs),
      units_(calls_[0]->shape.units),
      weight_x_(weight_x),
      chunk_rows_(std::max(kChunkRows, sequences_.count())),
      staged_x_(chunk_rows_ * weight_x.panels().row_bytes()),
      input_sums_(chunk_rows_ * weight_x.panels().count() * weight_x.panels().width() * 4),
      states_(2 * round_up(sequences_.count() * units_ * 4, kCacheLine)),
      tiles_(std::min(sequences_.count(), kStepRows) * weight_x.panels().width() * 4),
      h_(states_.data<float>()),
      next_h_(h_ + states_.bytes() / 8),
      hidden_rows_(sequences_.count()) {}

void TimeLoop::start() {
  for (Index rank = 0; rank < sequences_.count(); ++rank) {
    const Sequence& sequence = sequences_[rank];
    if (const float* h0 = calls_[sequence.call]->arguments.floats_or_null(kH0)) {
      std::copy_n(h0 + sequence.number * units_, units_, h(rank));
    } else {
      std::fill_n(h(rank), units_, 0.0f);
    }
  }
}

Index TimeLoop::multiply_inputs(Index step) {
  const Panels& panels = weight_x_.panels();
  for (x_rows_.clear(); step < sequences_.longest(); ++step) {
    const Index running = sequences_.running(step);
    if (static_cast<Index>(x_rows_.size()) + running > chunk_rows_) break;
    for (Index rank = 0; rank < running; ++rank) {
      const RecurrentCall& call = *calls_[sequences_[rank].call];
      x_rows_.push_back(call.arguments[kX].source(call.shape.x) +
                        sequences_[rank].row(step) * inputs_);
    }
  }
  const auto rows = static_cast<Index>(x_rows_.size());
  const auto staged = [&](Index row) { return staged_x_.data() + row * panels.row_bytes(); };
  parallel_for(rows, inputs_ * kCostPerElement, [&](Index begin, Index end, int) {
    for (Index row = begin; row < end; ++row) {
      panels.stage(x_rows_[row], {0, 1}, 1, staged(row), nullptr);
    }
  });
  for_each_tile(panels, inputs_, rows, kChunkRows, [&](const PanelTile& tile, int worker) {
    weight_x_.multiply(staged(tile.row), tile.rows, tile.panel, sums_at(tile.panel, tile.row),
                       worker);
  });
  return step;
}

const char* TimeLoop::stage(Source state, const Panels& panels, Index running) {
  if (panels.takes_as_is(state.dtype)) return static_cast<const char*>(state.data);
  if (!staged_state_) staged_state_.emplace(sequences_.count() * panels.row_bytes());
  panels.stage(state, {units_, 1}, running, staged_state_->data(), nullptr);
  return staged_state_->data();
}

void TimeLoop::find_rows(Index step, Index running) {
  for (Index rank = 0; rank < running; ++rank) {
    float* hidden = calls_[sequences_[rank].call]->direct_hidden;
    if (hidden) hidden_rows_[rank] = hidden + sequences_[rank].row(step) * units_;
  }
}

}  // namespace kernelserve
