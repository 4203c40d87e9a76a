// The LSTM's gradient, from the tape of its forward pass.
//
// It walks the ranked sequences from their last steps to their first. A step gives the gradient of
// its gates' sums, whose product with the transposed weight_h goes to the step before. Those of a
// chunk of steps then give the gradients of x and of the weights in a few large GEMMs. Padding
// is never read.
#include "kernels/gemm/backends/onednn_blas.h"
#include "kernels/rnn/recurrence_gemm.h"
#include "kernels/rnn/sequences.h"

namespace kernelserve {
namespace {

using namespace recurrent;

enum OwnInput { kC0 = kOwnInputs, kPeepholes, kTape, kOfHidden, kOfHN, kOfCell, kOfCN };
enum Output { kGradX, kGradWeightX, kGradWeightH, kGradBias, kGradPeepholes, kGradH0, kGradC0 };

// A weight's gradient is read and written once for each chunk, which so many rows repay.
constexpr Index kGradientChunkRows = 512;
constexpr Index kSide = 256;  // of the square of a weight's gradient that one task adds to

// sgemm reads down its operands' columns. Rows that are a power of two apart share a few sets of
// the cache, which halves its speed with AVX2.
Index padded(Index columns) { return columns % 64 == 0 ? columns + 16 : columns; }

// The panels of a weight's transpose. Each panel gives the gradient of some of the weight's `rows`.
Panels transposed(DType weight, Index rows, Index units) {
  return {DType::float32, {weight, {1, 4 * units}}, 4 * units, rows, rows > 64 ? 64 : 0};
}

struct LstmGrad final : Kernel {
  LstmGrad(const RecurrentShape& given_shape, LstmActivations given_activations)
      : shape(given_shape), activations(given_activations) {
    to_input.support_up_to(kChunkRows, 1);
    support_steps(to_hidden, shape.sequences);
    name = to_hidden.name(shape.sequences) + "+" + kGemmName + "+kernelserve:lstm_grad";
  }

  void prepare(const Arguments& arguments) const override {
    if (arguments.wants(kGradX)) to_input.resident_pack(arguments[kWeightX]);
    to_hidden.resident_pack(arguments[kWeightH]);
  }

  const char* run(Arguments& arguments) const override;

  Index scratch_bytes() const override {
    const Index bookkeeping = 64, gates = 4 * shape.units;
    const Index row_floats = padded(shape.inputs) + padded(shape.units) + padded(gates) + gates;
    return chunk_rows() * (4 * row_floats + bookkeeping) +
           shape.sequences * (4 * 5 * shape.units + bookkeeping) + to_input.pack_bytes() +
           to_hidden.pack_bytes();
  }
  Index held_bytes() const override { return to_input.held_bytes() + to_hidden.held_bytes(); }

  Index chunk_rows() const {
    const Index most = std::max(kGradientChunkRows, shape.sequences);
    const Index rows_each_step = shape.layout == SequenceLayout::packed ? 1 : shape.sequences;
    return std::min(most, shape.steps.value_or(most) * rows_each_step);
  }

  const RecurrentShape shape;
  const LstmActivations activations;
  Panels to_input = transposed(shape.weight_x, shape.inputs, shape.units);
  Panels to_hidden = transposed(shape.weight_h, shape.units, shape.units);
  std::string name;
};

// One run. The gradients of h, c and the peepholes are kept by rank.
class Pass {
 public:
  Pass(const LstmGrad& layer, Arguments& arguments) : layer_(layer), arguments_(arguments) {
    if (grad_x_) weight_x_.emplace(layer.to_input, arguments[kWeightX]);
  }

  void run() {
    batch_.fill_padding(floats(grad_x_), inputs_, 0);
    for (Index rank = 0; rank < sequences_.count(); ++rank) {
      std::copy_n(state(kOfHN, rank), units_, grad_h(rank));
      std::copy_n(state(kOfCN, rank), units_, grad_c(rank));
    }
    for (Index end = sequences_.longest(); end > 0;) {
      end = walk_chunk(end);
      if (grad_x_) multiply_for_x();
      multiply_for_weights();
    }
    write_the_rest();
  }

 private:
  // A row of a chunk.
  struct Place {
    Index rank, step;
  };

  // The gradient of a weight or the bias. It is the sum, over the chunks, of the transpose of the
  // rows that the weight multiplied, times the gradient of their sums.
  struct WeightGradient {
    float* out;  // [height, 4 * units]; null if it is not wanted
    Index height;
    Block factor;  // [chunk's rows, padded height]

    float* row(Index index) const { return factor.data<float>() + index * padded(height); }
  };

  float* allocate(Output output, Index count) const {
    return floats_for(arguments_.allocate(output, DType::float32, count), nullptr);
  }
  WeightGradient weight_gradient(Output output, Index height) const {
    float* out = allocate(output, height * gates_);
    return {out, height, Block(out ? chunk_rows_ * padded(height) * 4 : 0)};
  }

  // A row of an optional input that is as wide as h.
  const float* row_or_zeros(int input, Index row) const {
    return arguments_.has(input) ? arguments_[input].as<float>() + row * units_ : zeros_.data();
  }
  const float* state(int input, Index rank) const {
    return row_or_zeros(input, sequences_[rank].number);
  }
  const float* taped(Index rank, Index step, Index block) const {
    return arguments_[kTape].as<float>() +
           (sequences_[rank].row(step) * kTapeBlocks + block) * units_;
  }
  float* grad_h(Index rank) const { return states_.data<float>() + 2 * rank * units_; }
  float* grad_c(Index rank) const { return grad_h(rank) + units_; }
  float* grad_sums(Index row) const { return grad_sums_.data<float>() + row * gates_; }
  Index rows() const { return static_cast<Index>(places_.size()); }

  // Goes back through as many steps before `end` as fit a chunk. Returns the earliest.
  Index walk_chunk(Index end) {
    Index later_rows = 0;
    for (places_.clear(); end > 0 && rows() + sequences_.running(end - 1) <= chunk_rows_;) {
      const Index running = sequences_.running(--end);
      round(later_rows, end, running);
      for (Index rank = 0; rank < running; ++rank) places_.push_back({rank, end});
      later_rows = running;
    }
    if (end > 0 || arguments_.wants(kGradH0)) round(later_rows, std::nullopt, later_rows);
    return end;
  }

  // Passes the chunk's last `later_rows` on to the gradient of h. With a step, it then adds that
  // step's rows to the chunk.
  void round(Index later_rows, std::optional<Index> step, Index running) {
    const Panels& panels = layer_.to_hidden;
    const auto take = [&](const PanelTile& tile, int worker) {
      const Index first = tile.panel * panels.width();
      const Index size = std::min(panels.width(), units_ - first);
      const Index passed = std::clamp<Index>(later_rows - tile.row, 0, tile.rows);
      float* product = tiles_.of<float>(worker);
      if (passed > 0) {
        weight_h_.multiply(grad_sums(rows() - later_rows + tile.row), passed, tile.panel, product,
                           worker);
      }
      for (Index row = 0, rank = tile.row; row < tile.rows; ++row, ++rank) {
        const float* later = row < passed ? product + row * panels.width() : grad_h(rank) + first;
        if (step) {
          step_back({rank, *step}, first, size, later);
        } else {
          std::copy_n(later, size, grad_h(rank) + first);
        }
      }
    };
    for_each_tile(panels, gates_, running, kStepRows, take, step.value_or(1) % 2 == 1);
  }

  void step_back(Place place, Index first, Index size, const float* later) {
    const auto [rank, step] = place;
    const Index row = sequences_[rank].row(step);
    const auto sums = [&, at = grad_sums(rows() + rank) + first](int gate) {
      return at + shape_.gate_blocks[gate] * units_;
    };
    microkernels().gates->lstm_grad(
        {size,
         units_,
         taped(rank, step, 0) + first,
         (step > 0 ? taped(rank, step - 1, kTapedCell) : state(kC0, rank)) + first,
         row_or_zeros(kOfHidden, row) + first,
         row_or_zeros(kOfCell, row) + first,
         later,
         grad_c(rank) + first,
         {sums(0), sums(1), sums(2), sums(3)},
         peepholes_ ? peepholes_ + first : nullptr,
         peepholes_ ? &grad_peepholes_[3 * rank * units_ + first] : nullptr},
        layer_.activations);
  }

  void multiply_for_x() const {
    const Panels& panels = layer_.to_input;
    for_each_tile(panels, gates_, rows(), kChunkRows, [&](const PanelTile& tile, int worker) {
      const Index first = tile.panel * panels.width();
      float* product = tiles_.of<float>(worker);
      weight_x_->multiply(grad_sums(tile.row), tile.rows, tile.panel, product, worker);
      for (Index row = 0; row < tile.rows; ++row) {
        const auto [rank, step] = places_[tile.row + row];
        std::copy_n(product + row * panels.width(), std::min(panels.width(), inputs_ - first),
                    grad_x_ + sequences_[rank].row(step) * inputs_ + first);
      }
    });
  }

  // The tape has no h, which takes one activation to get back.
  void stage_factors(Index row) const {
    const auto [rank, step] = places_[row];
    const auto& [of_x, of_h, of_bias] = weights_;
    std::copy_n(grad_sums(row), gates_, padded_sums_.data<float>() + row * padded(gates_));
    if (of_x.out) {
      microkernels().convert(arguments_[kX].source(shape_.x) + sequences_[rank].row(step) * inputs_,
                             floats(of_x.row(row)), inputs_);
    }
    if (of_bias.out) *of_bias.row(row) = 1;
    if (!of_h.out) return;
    float* h = of_h.row(row);
    if (step == 0) {
      std::copy_n(state(kH0, rank), units_, h);
      return;
    }
    microkernels().unary(layer_.activations.cell, taped(rank, step - 1, kTapedCell), h, units_);
    microkernels().binary(Function::multiply, {h, units_},
                          {taped(rank, step - 1, kTapedOutputGate), units_}, h, units_);
  }

  void multiply_for_weights() {
    parallel_for(rows(), (inputs_ + 8 * units_) * kCostPerElement,
                 [&](Index begin, Index end, int) {
                   for (Index row = begin; row < end; ++row) stage_factors(row);
                 });
    const Index width = std::clamp<Index>(round_up(gates_ / thread_count(), 16), 64, kSide);
    const Index strips = ceil_div(gates_, width);
    for (const WeightGradient& weight : weights_) {
      if (!weight.out) continue;
      const auto add = [&](Index top, Index left) {
        sgemm({weight.row(0) + top, padded(weight.height), true},
              {padded_sums_.data<float>() + left, padded(gates_)},
              std::min(kSide, weight.height - top), rows(), std::min(width, gates_ - left), 1,
              has_sums_ ? 1 : 0, {weight.out + top * gates_ + left, gates_});
      };
      parallel_for(ceil_div(weight.height, kSide) * strips,
                   2 * (std::min(kSide, weight.height) + 4) * rows() * width,
                   [&](Index begin, Index end, int) {
                     for (Index task = begin; task < end; ++task) {
                       add(task / strips * kSide, task % strips * width);
                     }
                   });
    }
    has_sums_ = true;
  }

  void write_the_rest() const {
    for (const WeightGradient& weight : weights_) {
      if (weight.out && !has_sums_) std::fill_n(weight.out, weight.height * gates_, 0.0f);
    }
    if (float* out = allocate(kGradPeepholes, 3 * units_)) {
      microkernels().sum_rows(grad_peepholes_.data(), sequences_.count(), 3 * units_, out);
    }
    float* h0 = allocate(kGradH0, sequences_.count() * units_);
    float* c0 = allocate(kGradC0, sequences_.count() * units_);
    for (Index rank = 0; rank < sequences_.count(); ++rank) {
      if (h0) std::copy_n(grad_h(rank), units_, h0 + sequences_[rank].number * units_);
      if (c0) std::copy_n(grad_c(rank), units_, c0 + sequences_[rank].number * units_);
    }
  }

  const LstmGrad& layer_;
  Arguments& arguments_;
  const RecurrentShape& shape_ = layer_.shape;
  const Batch batch_ = Batch::checked(shape_, arguments_);
  const Sequences sequences_{{&batch_}};
  const Index inputs_ = shape_.inputs, units_ = shape_.units, gates_ = 4 * units_;
  const Index chunk_rows_ = layer_.chunk_rows();

  const PackedWeight weight_h_{layer_.to_hidden, arguments_[kWeightH]};
  std::optional<PackedWeight> weight_x_;
  const float* const peepholes_ = arguments_.floats_or_null(kPeepholes);
  const std::vector<float> zeros_ = std::vector<float>(units_);

  float* const grad_x_ = allocate(kGradX, batch_.rows() * inputs_);
  const WeightGradient weights_[3] = {weight_gradient(kGradWeightX, inputs_),
                                      weight_gradient(kGradWeightH, units_),
                                      weight_gradient(kGradBias, 1)};
  bool has_sums_ = false;  // whether any chunk has been added to the weights' gradients
  std::vector<float> grad_peepholes_ =
      std::vector<float>(peepholes_ ? sequences_.count() * 3 * units_ : 0);
  const Block states_{sequences_.count() * 2 * units_ * 4};

  std::vector<Place> places_;                        // the current chunk's rows
  const Block grad_sums_{chunk_rows_ * gates_ * 4};  // in the order of the weights' columns
  const Block padded_sums_{chunk_rows_ * padded(gates_) * 4};
  const Scratch tiles_{kChunkRows * std::max(layer_.to_input.width(), layer_.to_hidden.width()) *
                       4};
};

const char* LstmGrad::run(Arguments& arguments) const {
  Pass(*this, arguments).run();
  return name.c_str();
}

}  // namespace

KernelPtr make_lstm_grad(const RecurrentShape& shape, LstmActivations activations) {
  const SingleThreaded single_threaded;
  return std::make_shared<LstmGrad>(shape, activations);
}

}  // namespace kernelserve
