// Pointwise convolution by a microkernel of ours. The layers of a mobile network have so few
// channels that storing the sums and finishing them takes longer than the products do.
#include <cstring>

#include "core/threads.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve::convolution {
namespace {

constexpr Index kBlock = 24;  // pixels, a multiple of each of the microkernel's blocks
// A band's pixels stay in the L1 cache while the panels pass them.
constexpr Index kBandFloats = 6 * 1024, kMostBlocks = 8;

class Pointwise final : public Kernel {
 public:
  Pointwise(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape),
        epilogue_(epilogue),
        pixels_(shape.images * shape.window.pixels()),
        band_(std::clamp<Index>(kBandFloats / shape.inputs / kBlock, 1, kMostBlocks) * kBlock),
        lanes_(microkernels().windows->lanes),
        vectors_(ceil_div(shape.outputs, lanes_)),
        panels_(ceil_div(shape.outputs, microkernels().windows->widest_panel)) {}

  void prepare(const Arguments& arguments) const override { pack(arguments, true); }

  const char* run(Arguments& arguments) const override { return run_batched({{this, &arguments}}); }

  const void* shared_weight(const Arguments& arguments) const override {
    return arguments[kWeight].resident;
  }

  bool can_batch_with(const Arguments& arguments, const Member& other) const override {
    const auto* peer = dynamic_cast<const Pointwise*>(other.kernel);
    const auto weights = peer ? pack(arguments, true) : nullptr;
    return weights && weights == peer->pack(*other.arguments, true);
  }

  // The members' bands follow one another in one loop, while the weight is in the cache.
  const char* run_batched(const std::vector<Member>& members) const override {
    std::vector<Call> calls;
    calls.reserve(members.size());
    Index bands = 0, most_pixels = 0, most_staged = 0;
    for (const auto& [kernel, arguments] : members) {
      const Pointwise& own = static_cast<const Pointwise&>(*kernel);
      calls.push_back({own, *arguments,
                       Finisher(own.epilogue_, *arguments, own.pixels_, shape_.outputs), bands});
      bands += ceil_div(own.pixels_, band_);
      most_pixels = std::max(most_pixels, std::min(band_, own.pixels_));
      most_staged = std::max(most_staged, own.staged_bytes());
    }
    const auto weights = pack(*members[0].arguments, false);
    const Scratch staged(most_staged), tiles(tile_bytes());
    const Index cost =
        most_pixels * vectors_ * lanes_ / panels_ * (shape_.inputs + kCostPerElement);
    parallel_for(bands * panels_, cost, [&](Index begin, Index end, int worker) {
      for (Index band = begin / panels_; band * panels_ < end; ++band) {
        const Call& call = *std::find_if(calls.rbegin(), calls.rend(),
                                         [&](const Call& each) { return each.first_band <= band; });
        const Range panels{std::max<Index>(begin - band * panels_, 0),
                           std::min(end - band * panels_, panels_)};
        call.kernel.run_band(call, band - call.first_band, panels, weights->data<float>(),
                             staged.of<float>(worker), tiles.of<float>(worker));
      }
    });
    return "kernelserve:pointwise";
  }

  Index scratch_bytes() const override {
    return (shape_.transposed_taps ? 2 : 1) * pack_bytes() +
           thread_count() * (staged_bytes() + tile_bytes());
  }

 private:
  struct Call {
    const Pointwise& kernel;
    const Arguments& arguments;
    Finisher finisher;
    Index first_band;  // among those of all the members
  };

  // A gated copy of a band repays only if several panels read it.
  bool stages() const { return shape_.is_gated && panels_ > 1; }
  Index pack_bytes() const { return shape_.inputs * vectors_ * lanes_ * sizeof(float); }
  Index staged_bytes() const { return stages() ? band_ * shape_.inputs * sizeof(float) : 0; }
  Index tile_bytes() const { return band_ * ceil_div(vectors_, panels_) * lanes_ * sizeof(float); }

  // Panels are even, since one of a single vector loads an input for every multiplication.
  Range channels_of(Index panel) const {
    const auto start = [&](Index index) { return index * vectors_ / panels_ * lanes_; };
    return {start(panel), std::min(start(panel + 1), shape_.outputs)};
  }

  // Each panel is [inputs, whole vectors of outputs].
  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    const auto fill = [&](char* to) {
      const Index inputs = shape_.inputs;
      Source filters = arguments[kWeight].source(shape_.weight);
      const Block arranged(shape_.transposed_taps ? pack_bytes() : 0);
      if (shape_.transposed_taps) {
        const Target dense = floats(arranged.data<float>());
        read_filters(shape_, arguments[kWeight].data, {0, shape_.outputs}, dense);
        filters = dense;
      }
      std::memset(to, 0, pack_bytes());
      for (Index panel = 0; panel < panels_; ++panel) {
        const Range channels = channels_of(panel);
        convert_matrix(filters + channels.begin * inputs, {1, inputs},
                       Target{DType::float32, to} + channels.begin * inputs,
                       round_up(channels.size(), lanes_), inputs, channels.size());
      }
    };
    return packed_weight(shape_, arguments[kWeight], {kPointwisePack}, pack_bytes(), only_kept,
                         fill);
  }

  // A gate belongs to one image, so a gated band is taken an image at a time.
  void run_band(const Call& call, Index band, Range panels, const float* weights, float* staged,
                float* sums) const {
    const Index inputs = shape_.inputs, end = std::min((band + 1) * band_, pixels_);
    const Index per_gate = shape_.is_gated ? shape_.window.pixels() : pixels_;
    for (Range pixels{band * band_, 0}; pixels.begin < end; pixels.begin = pixels.end) {
      const Index image = pixels.begin / per_gate;
      pixels.end = std::min((image + 1) * per_gate, end);
      PointwiseTile tile{};
      tile.x = {call.arguments[kX].as<float>() + pixels.begin * inputs, inputs};
      tile.pixels = pixels.size();
      tile.inputs = inputs;
      if (shape_.is_gated) tile.gate = call.arguments[kGate].as<float>() + image * inputs;
      if (stages()) {
        microkernels().windows->combine(tile.x, {tile.gate}, {staged, inputs}, tile.pixels, inputs);
        tile.x.data = staged;
        tile.gate = nullptr;
      }
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range channels = channels_of(panel);
        tile.weights = weights + channels.begin * inputs;
        tile.outputs = channels.size();
        multiply(tile, call.finisher, pixels, channels, sums);
      }
    }
  }

  void multiply(PointwiseTile tile, const Finisher& finisher, Range pixels, Range channels,
                float* sums) const {
    if (finisher.is_one_combination()) {
      const Target out = finisher.out() + (pixels.begin * shape_.outputs + channels.begin);
      tile.out = {static_cast<float*>(out.data), shape_.outputs};
      microkernels().windows->pointwise(tile,
                                        finisher.combination_at(pixels.begin, channels.begin));
    } else {
      tile.out = {sums, channels.size()};
      microkernels().windows->pointwise(tile, {});
      finisher.finish({sums, channels.size()}, pixels, channels);
    }
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  Index pixels_, band_, lanes_, vectors_, panels_;
};

}  // namespace

KernelPtr make_pointwise(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return std::make_shared<Pointwise>(shape, epilogue);
}

}  // namespace kernelserve::convolution
