// Scales, bias, residual, activation and rounding, while a tile of sums is still in the cache.
// Most of oneDNN's post-ops lose NaN, and none can write a slice of the output's channels.
#include <cmath>

#include "kernels/conv/convolution.h"
#include "kernels/gemm/matrix.h"

namespace kernelserve::convolution {
namespace {

constexpr Index kPiece = 2048;  // floats that stay in the L1 cache from one pass to the next

}  // namespace

Finisher::Finisher(const Epilogue& epilogue, Arguments& arguments, Index pixels, Index channels,
                   bool biased)
    : epilogue_(epilogue),
      channels_(channels),
      out_(arguments.allocate(0, epilogue.out, pixels * channels)),
      residual_{epilogue.residual, arguments.has(kResidual) ? arguments[kResidual].data : nullptr},
      bias_(biased ? nullptr : arguments.floats_or_null(kBias)),
      gain_(arguments.floats_or_null(kGain)),
      offset_(arguments.floats_or_null(kOffset)),
      out_scale_(arguments.scalar_or(kOutScale, 1)),
      out_zero_point_(arguments.scalar_or(kOutZeroPoint, 0)),
      requantizes_(arguments.has(kOutScale) || arguments.has(kOutZeroPoint)) {
  if (arguments.has(kXScale) || arguments.has(kWeightScale)) {
    scales_.assign(channels, arguments.scalar_or(kXScale, 1));
    for (Index channel = 0; channel < channels; ++channel) {
      scales_[channel] *= of_channel(arguments, kWeightScale, channel, 1);
    }
  }
  const bool activates = epilogue.activation != FusedActivation::clip ||
                         std::isfinite(epilogue.low) || std::isfinite(epilogue.high);
  combines_ = activates || bias_ || gain_ || residual_.data || !scales_.empty();
  changes_sums_ = combines_ || epilogue.function != Function::identity || requantizes_;
}

Combination Finisher::terms_from(Index channel, Rows<const float> residual) const {
  Combination terms;
  if (!scales_.empty()) terms.scales = &scales_[channel];
  if (bias_) terms.bias = bias_ + channel;
  if (gain_ && epilogue_.function == Function::identity) {
    terms.gain = gain_ + channel;
    terms.offset = offset_ + channel;
  }
  (epilogue_.residual_first ? terms.before : terms.after) = residual;
  terms.activation = epilogue_.activation;
  terms.low = epilogue_.low;
  terms.high = epilogue_.high;
  return terms;
}

Combination Finisher::combination_at(Index pixel, Index channel) const {
  const auto* residual = static_cast<const float*>(residual_.data);
  return terms_from(channel,
                    {residual ? residual + pixel * channels_ + channel : nullptr, channels_});
}

void Finisher::finish(Rows<const float> sums, Range pixels, Range channels) const {
  const Index at = pixels.begin * channels_ + channels.begin;
  if (!changes_sums_ && sums.data == (out_ + at).data) return;
  if (is_one_combination()) {
    // With no term for each channel, the pixels are one row, which fills the vectors.
    const bool is_flat = !bias_ && !gain_ && scales_.empty() && sums.stride == channels_ &&
                         channels.size() == channels_;
    microkernels().windows->combine(sums, combination_at(pixels.begin, channels.begin),
                                    {static_cast<float*>(out_.data) + at, channels_},
                                    is_flat ? 1 : pixels.size(),
                                    channels.size() * (is_flat ? pixels.size() : 1));
    return;
  }
  const Index width = std::min(channels.size(), kPiece), height = kPiece / width;
  for (Index row = 0; row < pixels.size(); row += height) {
    for (Index column = 0; column < channels.size(); column += width) {
      const Index pixel = pixels.begin + row, channel = channels.begin + column;
      finish_piece({sums.data + row * sums.stride + column, sums.stride},
                   {pixel, std::min(pixel + height, pixels.end)},
                   {channel, std::min(channel + width, channels.end)});
    }
  }
}

void Finisher::finish_piece(Rows<const float> sums, Range pixels, Range channels) const {
  const Microkernels& vector = microkernels();
  const Index rows = pixels.size(), columns = channels.size(), count = rows * columns;
  const Index at = pixels.begin * channels_ + channels.begin;
  alignas(kCacheLine) float piece[kPiece], residual[kPiece];
  float* values = columns == channels_ ? floats_for(out_ + at, piece) : piece;

  if (residual_.data) {
    convert_matrix(residual_ + at, {channels_, 1}, floats(residual), columns, rows, columns);
  }
  const bool adds_last = residual_.data && !epilogue_.residual_first;
  const float* first = residual_.data && !adds_last ? residual : nullptr;
  if (combines_ || sums.stride != columns) {
    vector.windows->combine(sums, terms_from(channels.begin, {first, columns}), {values, columns},
                            rows, columns);
    sums.data = values;
  }
  vector.unary(epilogue_.function, sums.data, values, count);
  if (gain_ && epilogue_.function != Function::identity) {
    const Combination affine{gain_ + channels.begin, offset_ + channels.begin};
    vector.windows->combine({values, columns}, affine, {values, columns}, rows, columns);
  }
  if (adds_last) vector.binary(Function::add, {values, count}, {residual, count}, values, count);

  // A short row would not fill the vectors that narrow it, so a slice is narrowed whole.
  alignas(kCacheLine) double narrowed[kPiece];
  const Target dense = columns == channels_ ? out_ + at : Target{out_.dtype, narrowed};
  Source result = floats(values);
  if (requantizes_) {
    vector.windows->requantize(values, dense, count, out_scale_, out_zero_point_);
    result = dense;
  } else if (out_.dtype != DType::float32) {
    vector.convert(result, dense, count);
    result = dense;
  }
  if (columns < channels_) {
    copy_matrix(result, {columns, 1}, (out_ + at).data, {channels_, 1}, rows, columns);
  }
}

}  // namespace kernelserve::convolution
