// A convolution as single-threaded oneDNN primitives, each on a band of rows and a slice of the
// output's channels. A row is one step along the first spatial axis: in one dimension, a pixel.
//
// One primitive, which knows no padding along that axis, can serve every band of a long input,
// whatever its length: a band at an edge is first staged, with zeros around it.
//
// Generating a primitive's code takes about 200 µs. Where rows are single pixels and a model's
// sizes vary, a band is cut into pieces of a few fixed sizes, so a new size generates none.
#include <cmath>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/onednn.h"
#include "core/threads.h"
#include "kernels/conv/convolution.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve::convolution {
namespace {

using Descriptor = dnnl::convolution_forward::primitive_desc;
using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

// A slice's weights and a tile's sums share the L2 cache with the band that they come from.
constexpr Index kSliceWeights = 64 * 1024, kTileSums = 32 * 1024;
constexpr Index kLeastPixels = 96, kMostPixels = 1024;  // of a band, unless one row has more
constexpr Index kRowStep = 8;  // between the sizes of bands whose rows are single pixels
// oneDNN gives the weights another layout for fewer pixels than this.
constexpr Index kLargePiece = 64;
// Padding fewer pixels than this to whole pieces would slow a pointwise layer by several percent.
constexpr Index kLeastPadded = 200;
// Among this many bands, staging the two at the ends costs less than primitives of their own.
constexpr Index kManyBands = 32;
// oneDNN counts bytes in 32 bits.
constexpr double kMostElements = 1 << 27;

// Some whole groups, or some channels of the only one.
struct Slice {
  Index groups, outputs;

  Index channels() const { return groups * outputs; }
};

// Primitives that agree on the layout of a slice's weights. A band has none if oneDNN has no fast
// kernel for it, or none with that layout.
struct Compiled {
  RowPrimitives primitives;
  Layout layout;
  PackLayout pack_key;
};

// How a band is computed.
struct Method {
  std::shared_ptr<const Compiled> compiled;
  Axis axis;          // the first axis, as the primitives see it
  bool pads = false;  // the primitive was made for this one band, and applies its padding

  bool exists() const { return compiled && compiled->primitives.count() > 0; }
  const RowPrimitives& primitives() const { return compiled->primitives; }
};

// The slice depends on the weight alone, so that every size of input can share a pack.
Slice choose_slice(const ConvolutionShape& shape) {
  const Index depth = gemm_k(shape);
  if (shape.groups * shape.outputs * depth <= kSliceWeights || shape.inputs == 1) {
    return {shape.groups, shape.outputs};
  }
  if (shape.groups > 1) {
    Index groups = std::clamp<Index>(kSliceWeights / (shape.outputs * depth), 1, shape.groups);
    while (shape.groups % groups != 0) --groups;
    return {groups, shape.outputs};
  }
  // The last slice is filled up with zeros, and oneDNN does best on four vectors at a time.
  const double ideal = std::max<Index>(kSliceWeights / depth, 64);
  const auto cost = [&](Index width) {
    const double misfit = 0.04 * std::abs(std::log2(width / ideal)) + (width % 64 ? 0.03 : 0);
    return round_up(shape.outputs, width) * (1 + misfit);
  };
  Index best = shape.outputs;
  for (Index width = 32; width < shape.outputs && width <= 2 * ideal; width += 16) {
    if (cost(width) < cost(best)) best = width;
  }
  return {1, best};
}

// Whether every window has a tap on the input. oneDNN's fast kernels take that for granted.
bool always_touches(const Axis& axis) {
  if (axis.before >= axis.extent() || axis.position(axis.out - 1) >= axis.size) return false;
  for (Index at = 0; axis.dilation > axis.size && at < axis.out; ++at) {
    if (axis.taps(at).size() == 0) return false;
  }
  return true;
}

class OneDnnConvolution final : public Kernel {
 public:
  OneDnnConvolution(const ConvolutionShape& shape, const Epilogue& epilogue)
      : shape_(shape), epilogue_(epilogue), images_(shape.images), slice_(choose_slice(shape)) {
    const bool both_bfloat16 = shape.precision == DType::bfloat16 ||
                               (shape.x == DType::bfloat16 && shape.weight == DType::bfloat16);
    // On a few channels oneDNN's bfloat16 kernels are the slower, and on one, 3.13's can be wrong.
    const bool is_native = both_bfloat16 && shape.inputs >= 16 && has_native_bfloat16();
    computed_ = is_native ? DType::bfloat16 : DType::float32;
    slices_ = ceil_div(shape.groups * shape.outputs, slice_.channels());
    choose_axes();
    choose_bands();
    choose_post_op();
    if (!suits_onednn(rows_)) return;
    if (!shape.size_varies || !choose_pieces()) choose_whole_bands();
    if (!is_usable()) return;
    slice_bytes_ = round_up(inner_.compiled->layout.get_size(), kCacheLine);
    for (const Method* method : {&inner_, &first_, &last_}) {
      scratchpad_bytes_ = std::max(scratchpad_bytes_, method->primitives().scratchpad_bytes());
    }
  }

  bool is_usable() const { return inner_.exists(); }

  void prepare(const Arguments& arguments) const override {
    const bool is_packed = knows_zero_points(arguments) && pack(arguments, true);
    if (!is_packed) weights_reorder();
  }

  const char* run(Arguments& arguments) const override { return run_batched({{this, &arguments}}); }

  const void* shared_weight(const Arguments& arguments) const override {
    return arguments[kWeight].resident;
  }

  bool can_batch_with(const Arguments& arguments, const Member& other) const override {
    const auto* peer = dynamic_cast<const OneDnnConvolution*>(other.kernel);
    const auto weights = peer ? pack(arguments, true) : nullptr;
    return weights && weights == peer->pack(*other.arguments, true);
  }

  // Each member keeps its own bands, and they take turns at a slice while it is in the cache.
  const char* run_batched(const std::vector<Member>& members) const override {
    const std::vector<float> no_bias(slice_.channels());
    std::vector<Call> calls;
    calls.reserve(members.size());
    Index bands = 0, input_bytes = 0, running_bytes = 0;
    for (const auto& [kernel, arguments] : members) {
      const OneDnnConvolution& own = static_cast<const OneDnnConvolution&>(*kernel);
      calls.push_back(own.start(*arguments, no_bias.data(), bands));
      bands += own.images_ * own.bands_;
      input_bytes = std::max(input_bytes, (*arguments)[kX].bytes);
      running_bytes = std::max(running_bytes, own.running_bytes());
    }
    const auto weights = pack(*members[0].arguments, false);
    const Scratch scratches(running_bytes);
    // Whichever of the input and the weight is larger is read once, a part by each worker.
    const bool by_slice = slices_ * slice_bytes_ > input_bytes;
    const Index cost = rows_ * row_outputs_ * slice_.channels() * (2 * gemm_k(shape_) + 64);
    parallel_for(bands * slices_, cost, [&](Index begin, Index end, int worker) {
      for (Index task = begin; task < end; ++task) {
        const Index slice = by_slice ? task / bands : task % slices_;
        const Index band = by_slice ? task % bands : task / slices_;
        const Call& call = *std::find_if(calls.rbegin(), calls.rend(),
                                         [&](const Call& each) { return each.first_band <= band; });
        call.kernel.run_tile(call, band - call.first_band, slice,
                             weights->data() + slice * slice_bytes_, scratches.of(worker), worker);
      }
    });
    return inner_.primitives().name().c_str();
  }

  Index scratch_bytes() const override {
    return slices_ * slice_bytes_ + thread_count() * std::max(running_bytes(), slice_bytes_);
  }
  Index held_bytes() const override {
    return std::max(inner_.primitives().count(), std::min<Index>(bands_, 3)) *
           Primitive::kHeldBytes;
  }

 private:
  struct Call {
    const OneDnnConvolution& kernel;
    const Arguments& arguments;
    Finisher finisher;
    const float* bias;
    Index first_band;  // among those of all the members
  };

  Call start(Arguments& arguments, const float* no_bias, Index first_band) const {
    check_zero_points(shape_, arguments);
    const Index pixels = images_ * axes_[0].out * row_outputs_;
    return {*this, arguments,
            Finisher(epilogue_, arguments, pixels, shape_.groups * shape_.outputs, adds_bias_),
            adds_bias_ && arguments.has(kBias) ? arguments[kBias].as<float>() : no_bias,
            first_band};
  }

  void choose_axes() {
    const Window& window = shape_.window;
    if (is_pointwise(window)) {
      const Index pixels = std::exchange(images_, 1) * window.pixels();
      axes_ = {Axis{pixels, pixels}};
      return;
    }
    for (const Axis& axis : {window.planes, window.rows, window.columns}) {
      if (axis.size > 1 || !is_pointwise(axis)) axes_.push_back(axis);
    }
    for (auto axis = axes_.begin() + 1; axis != axes_.end(); ++axis) {
      row_pixels_ *= axis->size;
      row_outputs_ *= axis->out;
    }
  }

  // The length of a sequence changes from call to call. Its padding is always staged, so that all
  // lengths share a few primitives.
  bool is_sequence() const { return axes_.size() == 1 && axes_[0].kernel > 1; }

  Index band_pixels() const {
    return std::clamp(kTileSums / slice_.channels(), kLeastPixels, kMostPixels);
  }

  // Bands are even, and come in few sizes. Those of a long input are all of the largest.
  void choose_bands() {
    const Index rows = axes_[0].out;
    const Index step = row_outputs_ == 1 ? kRowStep : 1;
    Index bands = ceil_div(rows, round_up(ceil_div(band_pixels(), row_outputs_), step));
    const Index cost = rows * row_outputs_ * slice_.channels() * (2 * gemm_k(shape_) + 64);
    if (images_ * slices_ < 4 * thread_count() && cost > kLeastSharedCost) {
      while (images_ * slices_ * bands % thread_count() != 0) ++bands;
    }
    rows_ = round_up(ceil_div(rows, bands), step);
    if (!is_sequence()) rows_ = std::min(rows_, rows);
    bands_ = ceil_div(rows, rows_);
  }

  // Where the primitive writes the output itself, a bias and relu then need no second pass.
  void choose_post_op() {
    adds_bias_ = slices_ == 1 && can_start_epilogue(shape_, epilogue_);
    applies_relu_ = adds_bias_ && epilogue_.is_relu;
    if (applies_relu_) epilogue_ = without_clip(epilogue_);
  }

  bool suits_onednn(Index rows) const {
    const double read = static_cast<double>(axes_[0].reach(rows)) * row_pixels_ * slice_inputs();
    const double written = static_cast<double>(rows) * row_outputs_ * slice_.channels();
    const double weights = static_cast<double>(slice_.channels()) * gemm_k(shape_);
    const auto is_modest = [](const Axis& axis) { return axis.stride + axis.extent() < 1 << 16; };
    // A wide stride or dilation can make a band mostly rows that no window reads.
    const bool is_sparse = read > kTileSums + written * gemm_k(shape_);
    return !is_sparse && std::max({read, written, weights}) < kMostElements &&
           std::all_of(axes_.begin(), axes_.end(), is_modest) &&
           std::all_of(axes_.begin() + 1, axes_.end(), always_touches);
  }

  Range rows_of(Index band) const {
    return {band * rows_, std::min((band + 1) * rows_, axes_[0].out)};
  }

  // The first axis as a band sees it where it lies, with the padding that it overlaps.
  Axis in_place(Index band) const {
    Axis axis = axes_[0];
    const Range rows = rows_of(band);
    const Index top = axis.position(rows.begin), bottom = top + axis.reach(rows.size());
    axis.size = std::min(bottom, axis.size) - std::max<Index>(top, 0);
    axis.out = rows.size();
    axis.before = std::max<Index>(-top, 0);
    return axis;
  }

  Axis unpadded(Index rows) const {
    const Axis& axis = axes_[0];
    return {axis.reach(rows), rows, axis.kernel, axis.stride, axis.dilation};
  }

  bool is_inner(const Axis& band) const {
    return band.out == rows_ && band.size == unpadded(rows_).size;
  }

  // Pieces that can make up any band. Short bands take 8, 16 and 32 rows. The others take 64, 72
  // and so on to 128, and then powers of two.
  bool choose_pieces() {
    if (axes_.size() > 1 || (!is_sequence() && axes_[0].out < kLeastPadded)) return false;
    const Index band = round_up(rows_, kRowStep);
    const Index least = band < kLargePiece ? kRowStep : kLargePiece;
    const Index most = band < kLargePiece ? kLargePiece / 2 : round_up(band_pixels(), kRowStep);
    if (!suits_onednn(std::max(band, most))) return false;
    std::vector<Axis> pieces;
    for (Index rows = least; rows <= most; rows += rows / kLargePiece == 1 ? kRowStep : rows) {
      pieces.push_back(unpadded(rows));
    }
    pieces_ = compile(pieces);
    const Index last = std::max(round_up(rows_of(bands_ - 1).size(), kRowStep), least);
    if (!pieces_->primitives.covers(band) || !pieces_->primitives.covers(last)) return false;
    rows_ = band;
    first_ = inner_ = {pieces_, unpadded(band)};
    last_ = {pieces_, unpadded(last)};
    return true;
  }

  // oneDNN chooses the weights' layout by the tile's size, and is slow with any other. So a band at
  // an end gets a primitive of its own only if that agrees with the one for the inner bands.
  void choose_whole_bands() {
    const auto can_be_padded = [&](const Axis& band) {
      return !is_sequence() && band.size > 0 && always_touches(band);
    };
    const bool is_whole = bands_ == 1 && can_be_padded(in_place(0));
    inner_ = method_for(is_whole ? in_place(0) : unpadded(rows_), is_whole);
    first_ = last_ = inner_;
    if (!inner_.exists() || bands_ == 1 || bands_ >= kManyBands) return;
    const auto for_end = [&](Index band) {
      const Axis axis = in_place(band);
      // Staging one small band costs less than generating code for each new size.
      const bool is_small = slices_ == 1 && staged_bytes() <= kTileSums * Index{sizeof(float)};
      if (shape_.size_varies && is_small && axis.out == rows_) return inner_;
      const Index rows = std::min(round_up(axis.out, kRowStep), rows_);
      Method method;
      if (can_be_padded(axis) && !is_inner(axis)) method = method_for(axis, true);
      if (!method.exists() && rows < rows_) method = method_for(unpadded(rows), false);
      return method.exists() ? method : inner_;
    };
    first_ = for_end(0);
    last_ = for_end(bands_ - 1);
  }

  Method method_for(const Axis& band, bool pads) const { return {compile({band}), band, pads}; }

  // The axes of a primitive. oneDNN has depthwise kernels only from two dimensions on.
  std::vector<Axis> axes_with(const Axis& band) const {
    std::vector<Axis> axes = axes_;
    axes[0] = band;
    if (axes.size() == 1 && slice_.groups > 1 && shape_.inputs == 1) {
      axes.insert(axes.begin(), Axis{});
    }
    return axes;
  }

  Layout weights_as(bool any) const {
    const std::vector<Axis> axes = axes_with(axes_[0]);
    dnnl::memory::dims sizes{slice_.outputs, shape_.inputs};
    for (const Axis& axis : axes) sizes.push_back(axis.kernel);
    if (slice_.groups > 1) sizes.insert(sizes.begin(), slice_.groups);
    constexpr Tag kFilters[2][3] = {{Tag::owi, Tag::ohwi, Tag::odhwi},
                                    {Tag::gowi, Tag::gohwi, Tag::godhwi}};
    return {sizes, onednn_type(computed_),
            any ? Tag::any : kFilters[slice_.groups > 1][axes.size() - 1]};
  }

  // Even a descriptor takes tens of microseconds, so the key is made without one.
  std::shared_ptr<const Compiled> compile(const std::vector<Axis>& bands) const {
    SharedKey key{static_cast<Index>(computed_),
                  applies_relu_,
                  slice_.groups,
                  slice_.outputs,
                  shape_.inputs,
                  static_cast<Index>(axes_.size()),
                  static_cast<Index>(bands.size())};
    const auto add = [&](const Axis& axis) {
      key.insert(key.end(),
                 {axis.size, axis.out, axis.kernel, axis.stride, axis.dilation, axis.before});
    };
    std::for_each(bands.begin(), bands.end(), add);
    std::for_each(axes_.begin() + 1, axes_.end(), add);
    if (inner_.exists()) key.insert(key.end(), pack_key().begin(), pack_key().end());

    return shared<Compiled>(key, [&] {
      Compiled compiled{{}, inner_.exists() ? inner_.compiled->layout : Layout(), {}};
      const std::vector arguments{DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST};
      for (const Axis& band : bands) {
        const Descriptor descriptor = describe(band);
        if (!is_optimized(descriptor)) continue;
        if (compiled.layout.is_zero()) compiled.layout = descriptor.weights_desc();
        if (compiled.layout != descriptor.weights_desc()) continue;
        compiled.primitives.add(band.out, std::make_shared<Primitive>(descriptor, arguments));
        compiled.pack_key = key_of(compiled.layout);
      }
      return compiled;
    });
  }

  Descriptor describe(const Axis& band) const {
    dnnl::memory::dims x{1, slice_inputs()}, out{1, slice_.channels()};
    dnnl::memory::dims strides, gaps, before, after;
    const std::vector<Axis> axes = axes_with(band);
    for (const Axis& axis : axes) {
      x.push_back(axis.size);
      out.push_back(axis.out);
      strides.push_back(axis.stride);
      gaps.push_back(axis.kernel > 1 ? axis.dilation - 1 : 0);
      before.push_back(axis.before);
      after.push_back(std::max<Index>(axis.reach(axis.out) - axis.before - axis.size, 0));
    }
    const Tag pixels = std::array{Tag::nwc, Tag::nhwc, Tag::ndhwc}[axes.size() - 1];
    dnnl::primitive_attr attributes = own_scratchpad();
    if (applies_relu_) {
      dnnl::post_ops post_ops;
      post_ops.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
      attributes.set_post_ops(post_ops);
    }
    const Layout bias({slice_.channels()}, onednn_type(DType::float32), Tag::a);
    return Descriptor(cpu_engine(), dnnl::prop_kind::forward_inference,
                      dnnl::algorithm::convolution_direct, {x, onednn_type(computed_), pixels},
                      weights_as(true), bias, {out, onednn_type(DType::float32), pixels}, strides,
                      gaps, before, after, attributes, /*allow_empty=*/true);
  }

  const PackLayout& pack_key() const { return inner_.compiled->pack_key; }

  std::shared_ptr<Block> pack(const Arguments& arguments, bool only_kept) const {
    return packed_weight(shape_, arguments[kWeight], with_zero_points(pack_key(), arguments),
                         slices_ * slice_bytes_, only_kept, [&](char* to) { fill(arguments, to); });
  }

  // Most plans find their weight packed already, and never need the reorder.
  const Primitive& weights_reorder() const {
    std::call_once(has_reorder_, [&] {
      const Layout from = weights_as(false);
      std::vector<Index> key = key_of(from);
      key.insert(key.begin(), dnnl_reorder);
      key.insert(key.end(), pack_key().begin(), pack_key().end());
      reorder_ = shared<Primitive>(key, [&] {
        return Primitive(dnnl::reorder::primitive_desc(cpu_engine(), from, cpu_engine(),
                                                       inner_.compiled->layout, own_scratchpad()),
                         {DNNL_ARG_FROM, DNNL_ARG_TO});
      });
    });
    return *reorder_;
  }

  void fill(const Arguments& arguments, char* to) const {
    const Primitive& reorder = weights_reorder();
    const Index depth = gemm_k(shape_), count = slice_.channels() * depth;
    const Scratch filters(count * item_size(computed_)), scratchpads(reorder.scratchpad_bytes());
    parallel_for(slices_, 4 * count * kCostPerElement, [&](Index begin, Index end, int worker) {
      for (Index slice = begin; slice < end; ++slice) {
        const Range channels = channels_of(slice);
        const Target dense{computed_, filters.of(worker)};
        read_centred_filters(shape_, arguments, channels, dense);
        zero(dense + channels.size() * depth, count - channels.size() * depth);
        reorder.run(worker, {dense.data, to + slice * slice_bytes_}, scratchpads.of(worker));
      }
    });
  }

  void run_tile(const Call& call, Index index, Index slice, const char* weights, char* scratch,
                int worker) const {
    const Arguments& arguments = call.arguments;
    const Finisher& finisher = call.finisher;
    const Index image = index / bands_, band = index % bands_;
    const Method& method = band == bands_ - 1 ? last_ : band == 0 ? first_ : inner_;
    const Range rows = rows_of(band);
    const Index start = axes_[0].position(rows.begin);
    const Index top = method.pads ? std::max<Index>(start, 0) : start;
    const Range read{top, top + method.axis.size};
    const bool is_inside = read.begin >= 0 && read.end <= axes_[0].size;

    const Index inputs = shape_.groups * shape_.inputs, row_size = row_pixels_ * inputs;
    Source x = arguments[kX].source(shape_.x) + image * axes_[0].size * row_size;
    if (is_inside && shape_.x == computed_ && slice_inputs() == inputs) {
      x = x + read.begin * row_size;
    } else {
      const Index first = shape_.groups > 1 ? slice * slice_inputs() : 0;
      stage(x + first, read, arguments.scalar_or(kXZeroPoint, 0), {computed_, scratch});
      x = {computed_, scratch};
    }

    const Index pixel = (image * axes_[0].out + rows.begin) * row_outputs_;
    auto* sums = reinterpret_cast<float*>(scratch + staged_bytes());
    if (slices_ == 1 && method.axis.out == rows.size())
      sums = floats_for(finisher.out() + pixel * slice_.channels(), sums);
    method.primitives().cover(method.axis.out, [&](const Primitive& primitive, Index row) {
      const Source piece = x + row * method.axis.stride * slice_inputs();
      primitive.run(worker, {piece.data, weights, call.bias, sums + row * slice_.channels()},
                    scratch + staged_bytes() + tile_bytes());
    });
    finisher.finish({sums, slice_.channels()}, {pixel, pixel + rows.size() * row_outputs_},
                    channels_of(slice));
  }

  // Copies a slice's channels of these rows, as the dtype that is computed. Padding becomes zeros.
  void stage(Source image, Range rows, float zero_point, Target to) const {
    const Range real = steps_within(rows.begin, 1, rows.size(), axes_[0].size);
    const Index inputs = shape_.groups * shape_.inputs, row_size = row_pixels_ * slice_inputs();
    zero(to, real.begin * row_size);
    zero(to + real.end * row_size, (rows.size() - real.end) * row_size);
    if (real.size() == 0) return;
    to = to + real.begin * row_size;
    convert_matrix(image + (rows.begin + real.begin) * row_pixels_ * inputs, {inputs, 1}, to,
                   slice_inputs(), real.size() * row_pixels_, slice_inputs());
    subtract(zero_point, to, real.size() * row_size);
  }

  static void zero(Target to, Index count) { std::memset(to.data, 0, count * item_size(to.dtype)); }

  Index slice_inputs() const { return slice_.groups * shape_.inputs; }
  Range channels_of(Index slice) const {
    const Index width = slice_.channels();
    return {slice * width, std::min((slice + 1) * width, shape_.groups * shape_.outputs)};
  }
  Index staged_bytes() const {
    const Index count = unpadded(rows_).size * row_pixels_ * slice_inputs();
    return round_up(count * item_size(computed_), kCacheLine);
  }
  Index running_bytes() const { return staged_bytes() + tile_bytes() + scratchpad_bytes_; }
  Index tile_bytes() const {
    return round_up(rows_ * row_outputs_ * slice_.channels() * sizeof(float), kCacheLine);
  }

  ConvolutionShape shape_;
  Epilogue epilogue_;  // what the primitives leave to do
  bool adds_bias_, applies_relu_;
  DType computed_;
  Index images_;
  std::vector<Axis> axes_;                  // those that oneDNN is told of
  Index row_pixels_ = 1, row_outputs_ = 1;  // the pixels in a row of the input and of the output
  Slice slice_;
  Index slices_, rows_, bands_;
  Method inner_, first_, last_;
  std::shared_ptr<const Compiled> pieces_;  // kept even if they do not fit, so as not to try again
  mutable std::once_flag has_reorder_;
  mutable PrimitivePtr reorder_;
  Index slice_bytes_ = 0, scratchpad_bytes_ = 0;
};

}  // namespace

KernelPtr make_onednn(const ConvolutionShape& shape, const Epilogue& epilogue) {
  const auto kernel = std::make_shared<OneDnnConvolution>(shape, epilogue);
  return kernel->is_usable() ? kernel : nullptr;
}

}  // namespace kernelserve::convolution
