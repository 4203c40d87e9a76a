// A transposed convolution as single-threaded oneDNN primitives, each on a band of the output's
// rows. Bands start a whole number of strides apart, so the inner ones share a primitive.
#include <map>

#include "core/onednn.h"
#include "core/threads.h"
#include "kernels/conv/convolution.h"

namespace kernelserve::convolution {
namespace {

using Descriptor = dnnl::deconvolution_forward::primitive_desc;
using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

constexpr auto kFloat = dnnl::memory::data_type::f32;
constexpr Index kBandSums = 32 * 1024;  // they share the L2 cache with the weight

Index row_sums(const ConvolutionShape& shape) { return shape.window.columns.out * shape.outputs; }
Index row_cost(const ConvolutionShape& shape) {
  const Window& window = shape.window;
  return row_sums(shape) * (2 * gemm_k(shape) / window.rows.stride / window.columns.stride + 64);
}

// Even a small image has a band for each thread. None is shorter than the window, so only the
// first and the last two can differ from the rest.
Index band_rows(const ConvolutionShape& shape) {
  const Axis& rows = shape.window.rows;
  const Index most = std::min(kBandSums / row_sums(shape), ceil_div(rows.out, thread_count()));
  return round_up(std::max(most, rows.kernel), rows.stride);
}

// The rows of the input that fall on a band, and the axis as a primitive for that band sees it.
struct Band {
  Band(const Axis& whole, Index index, Index rows) : axis(whole), first_output(index * rows) {
    axis.out = std::min(rows, whole.out - first_output);
    const Index top = first_output + whole.before, bottom = top + axis.out - 1;
    first_input = ceil_div(std::max<Index>(top - whole.kernel + 1, 0), whole.stride);
    axis.size = std::min(bottom / whole.stride + 1, whole.size) - first_input;
    axis.before = top - first_input * whole.stride;
  }

  std::array<Index, 3> key() const { return {axis.size, axis.out, axis.before}; }

  Axis axis;
  Index first_output, first_input;
};

Index cropped_after(const Axis& axis) { return axis.reach(axis.size) - axis.before - axis.out; }

Layout weights_as(const ConvolutionShape& shape, Tag tag) {
  return {{shape.outputs, shape.inputs, shape.window.rows.kernel, shape.window.columns.kernel},
          kFloat,
          tag};
}

Descriptor describe(const ConvolutionShape& shape, const Axis& rows) {
  const Axis& columns = shape.window.columns;
  return Descriptor(
      cpu_engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::deconvolution_direct,
      {{1, shape.inputs, rows.size, columns.size}, kFloat, Tag::nhwc}, weights_as(shape, Tag::any),
      {{1, shape.outputs, rows.out, columns.out}, kFloat, Tag::nhwc}, {rows.stride, columns.stride},
      {rows.before, columns.before}, {cropped_after(rows), cropped_after(columns)},
      own_scratchpad(),
      /*allow_empty=*/true);
}

// One for each kind of band. None unless all are fast, and agree on the layout of the weight.
std::map<std::array<Index, 3>, Descriptor> describe_bands(const ConvolutionShape& shape) {
  std::map<std::array<Index, 3>, Descriptor> descriptors;
  const Index rows = band_rows(shape), last = (shape.window.rows.out - 1) / rows;
  for (const Index index : {Index{0}, Index{1}, last - 1, last}) {
    const Band band(shape.window.rows, std::clamp<Index>(index, 0, last), rows);
    if (descriptors.count(band.key())) continue;
    const Descriptor descriptor = describe(shape, band.axis);
    // The other implementations are im2col or reference loops, and slower than the overlap-add.
    if (!descriptor || std::string(descriptor.impl_info_str()).find("brg") == std::string::npos) {
      return {};
    }
    descriptors.emplace(band.key(), descriptor);
    for (const auto& [key, other] : descriptors) {
      if (other.weights_desc() != descriptor.weights_desc()) return {};
    }
  }
  return descriptors;
}

class OneDnnTransposed final : public Kernel {
 public:
  OneDnnTransposed(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape), epilogue_(epilogue), rows_(band_rows(shape)) {
    for (const auto& [key, descriptor] : describe_bands(shape)) {
      const std::vector arguments{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST};
      primitives_[key] = std::make_shared<Primitive>(descriptor, arguments);
      scratchpad_bytes_ = std::max(scratchpad_bytes_, primitives_[key]->scratchpad_bytes());
      layout_ = descriptor.weights_desc();
    }
    if (primitives_.empty()) throw std::logic_error("oneDNN has no such transposed convolution");
    pack_key_ = key_of(layout_);
    pack_key_.push_back(dnnl_deconvolution);
    reorder_ = std::make_shared<Primitive>(
        dnnl::reorder::primitive_desc(cpu_engine(), weights_as(shape, Tag::iohw), cpu_engine(),
                                      layout_, own_scratchpad()),
        std::vector{DNNL_ARG_FROM, DNNL_ARG_TO});
  }

  void prepare(const Arguments& arguments) const override { pack(arguments, true); }

  const char* run(Arguments& arguments) const override {
    const Axis &rows = shape_.window.rows, &columns = shape_.window.columns;
    const auto weights = pack(arguments, false);
    const Index bands = ceil_div(rows.out, rows_), channels = shape_.outputs;
    const Finisher finisher(epilogue_, arguments, shape_.images * rows.out * columns.out, channels);
    const Scratch tiles(tile_bytes()), scratchpads(scratchpad_bytes_);
    const auto run_band = [&](Index image, const Band& band, int worker) {
      const Index input = (image * rows.size + band.first_input) * columns.size;
      const Index pixel = (image * rows.out + band.first_output) * columns.out;
      float* sums = floats_for(finisher.out() + pixel * channels, tiles.of<float>(worker));
      const float* x = arguments[kX].as<float>() + input * shape_.inputs;
      primitives_.at(band.key())->run(worker, {x, weights->data(), sums}, scratchpads.of(worker));
      finisher.finish({sums, channels}, {pixel, pixel + band.axis.out * columns.out},
                      {0, channels});
    };
    parallel_for(shape_.images * bands, rows_ * row_cost(shape_),
                 [&](Index begin, Index end, int worker) {
                   for (Index task = begin; task < end; ++task) {
                     run_band(task / bands, {rows, task % bands, rows_}, worker);
                   }
                 });
    return primitives_.begin()->second->name().c_str();
  }

  Index scratch_bytes() const override {
    return layout_.get_size() + thread_count() * (tile_bytes() + scratchpad_bytes_);
  }
  Index held_bytes() const override { return (primitives_.size() + 1) * Primitive::kHeldBytes; }

 private:
  Index tile_bytes() const { return rows_ * row_sums(shape_) * sizeof(float); }

  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    const auto fill = [&](char* to) {
      const Block scratchpad(reorder_->scratchpad_bytes());
      reorder_->run(own_worker(), {arguments[kWeight].data, to}, scratchpad.data());
    };
    return packed_weight(shape_, arguments[kWeight], pack_key_, layout_.get_size(), only_kept,
                         fill);
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;
  Index rows_, scratchpad_bytes_ = 0;
  std::map<std::array<Index, 3>, PrimitivePtr> primitives_;
  PrimitivePtr reorder_;
  Layout layout_;
  PackLayout pack_key_;
};

}  // namespace

bool onednn_has_transposed(const ConvolutionShape& shape) {
  // Every output must have a tap, and every input must reach the output.
  const auto is_plain = [](const Axis& axis) {
    return axis.dilation == 1 && axis.stride <= axis.kernel && axis.before >= 0 &&
           axis.before < axis.kernel && cropped_after(axis) >= 0 &&
           cropped_after(axis) < axis.kernel;
  };
  return is_plain(shape.window.rows) && is_plain(shape.window.columns) &&
         row_cost(shape) < kLongestRangeCost / band_rows(shape) && !describe_bands(shape).empty();
}

KernelPtr make_onednn_transposed(const ConvolutionShape& shape, const Epilogue& epilogue) {
  return std::make_shared<OneDnnTransposed>(shape, epilogue);
}

}  // namespace kernelserve::convolution
