// Products that round float operands to int8 or bfloat16.
//
// In int8, each row and each column has its own scale, so none affects another. A staged row is its
// bytes and then its RowScale, which only meets weights that are zero.
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/panels.h"

namespace kernelserve {
namespace {

constexpr Index kStep = ByteLayout::kDepthStep;

// The largest size of a weight in each of the columns of [depth, width].
std::vector<float> largest(const float* weights, Index depth, Index width) {
  std::vector<float> found(width);
  for (Index k = 0; k < depth; ++k, weights += width) {
    for (Index i = 0; i < width; ++i) found[i] = std::max(found[i], std::fabs(weights[i]));
  }
  return found;
}

// A quarter of the largest sum of weights of one sign, among ByteLayout's groups. Large weights are
// rarely neighbours, so this leaves more digits than a limit on each weight would.
std::vector<float> largest_groups(const float* weights, Index depth, Index width) {
  std::vector<float> found(width);
  for (Index k = 0; k < depth; k += k % kStep == 0 ? 2 : kStep - 2) {
    const float* first = weights + k * width;
    for (Index i = 0; i < width; ++i) {
      float sum = 0, sizes = 0;
      for (const Index member : {0, 1, 4, 5}) {
        sum += first[member * width + i] / 8;
        sizes += std::fabs(first[member * width + i]) / 8;
      }
      found[i] = std::max(found[i], sizes + std::fabs(sum));
    }
  }
  return found;
}

}  // namespace

// A call of oneDNN takes longer than a few rows do, and a model's weights come from beyond the L2
// cache, which our loop fetches ahead. AMX outruns it only on many rows.
DotProduct Panels::find_dot_loop() const {
  if ((has_amx() && !source_.meets_few_rows) || width_ % ByteLayout::kStrip != 0) return nullptr;
  if (quantizes()) return has_vnni() ? loops().bytes->vnni : loops().bytes->paired;
  const bool pairs = source_.precision == DType::bfloat16 && computed_ == DType::bfloat16;
  return pairs ? loops().bytes->bfloat16 : nullptr;
}

Index Panels::byte_depth() const { return round_up(depth_ * item_size(computed_), kStep); }

void Panels::pair_panel(const std::uint16_t* weights, char* to) const {
  const Index depth = byte_depth(), width = width_;
  for (Index k = 0; k < depth; k += 4, weights += 2 * width) {
    for (Index i = 0; i < width; ++i) {
      const std::uint16_t pair[] = {weights[i], weights[width + i]};
      std::memcpy(to + ByteLayout::place(k, i, depth), pair, sizeof pair);
    }
  }
}

void Panels::stage_bytes(Source from, Strides strides, Index rows, char* to) const {
  const bool is_ready = from.dtype == DType::float32 && strides.column == 1;
  std::vector<float> widened(is_ready ? 0 : depth_);
  for (Index row = 0; row < rows; ++row, from = from + strides.row, to += row_bytes()) {
    if (!is_ready) convert_matrix(from, strides, floats(widened.data()), depth_, 1, depth_);
    const float* values = is_ready ? static_cast<const float*>(from.data) : widened.data();
    const RowScale scale =
        loops().bytes->quantize_row(values, depth_, reinterpret_cast<std::uint8_t*>(to));
    std::memset(to + depth_, 0, row_bytes() - depth_);
    std::memcpy(to + byte_depth(), &scale, sizeof scale);
  }
}

void Panels::quantize_panel(const float* weights, std::int8_t* bytes, char* to) const {
  const Index depth = byte_depth(), width = width_;
  const bool in_groups = dot_loop_ && !has_vnni();
  std::vector<float> scales = (in_groups ? largest_groups : largest)(weights, depth, width);
  // Rounding adds up to 2 to a group. Without VNNI, oneDNN adds pairs of products in 16 bits.
  const float limit = in_groups ? (ByteLayout::kGroupLimit - 2) / 4 : has_vnni() ? 127 : 63;
  for (float& scale : scales) scale = std::max(scale / limit, std::numeric_limits<float>::min());
  for (Index k = 0; k < depth_; ++k) {  // a NaN or an infinity makes its column's scale NaN
    for (Index i = 0; i < width; ++i) scales[i] += weights[k * width + i] * 0;
  }

  std::vector<std::int32_t> sums(width), row(width);
  std::memset(bytes, 0, packed_depth_ * width);
  for (Index k = 0; k < depth_; ++k, weights += width) {
    for (Index i = 0; i < width; ++i) {
      const float steps = weights[i] / scales[i];
      row[i] = static_cast<std::int32_t>(steps == steps ? steps + std::copysign(0.5f, steps) : 0);
      sums[i] += row[i];
    }
    for (Index i = 0; i < width; ++i) {
      bytes[dot_loop_ ? ByteLayout::place(k, i, depth) : k * width + i] =
          static_cast<std::int8_t>(row[i]);
    }
  }
  std::memcpy(to + sums_offset_, sums.data(), width * sizeof sums[0]);
  std::memcpy(to + scales_offset(), scales.data(), width * sizeof scales[0]);
}

void Panels::rescale(const char* staged, Index rows, const char* packed, float* tile) const {
  loops().bytes->rescale(
      {reinterpret_cast<const std::uint8_t*>(staged) + byte_depth(), row_bytes()},
      {reinterpret_cast<const float*>(packed + scales_offset()),
       reinterpret_cast<const std::int32_t*>(packed + sums_offset_)},
      tile, rows, width_);
}

}  // namespace kernelserve
