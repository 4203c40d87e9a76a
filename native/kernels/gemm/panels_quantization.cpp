// GEMMs under `precision`: dynamic quantisation of float operands to int8, or rounding to bfloat16.
//
// In int8, each row and each column has its own scale, so none affects another. A staged row is its
// bytes and then its RowScale, which only meets weights that are zero.
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/gemm/panels.h"

namespace kernelserve {
namespace {

constexpr Index kStep = ByteLayout::kKStep;

// The largest size of a weight in each of the columns of [K, width].
std::vector<float> largest(const float* weights, Index k, Index width) {
  std::vector<float> found(width);
  for (Index p = 0; p < k; ++p, weights += width) {
    for (Index i = 0; i < width; ++i) found[i] = std::max(found[i], std::fabs(weights[i]));
  }
  return found;
}

// A quarter of the largest sum of weights of one sign, among ByteLayout's groups. Large weights are
// rarely neighbours, so this leaves more digits than a limit on each weight would.
std::vector<float> largest_groups(const float* weights, Index k, Index width) {
  std::vector<float> found(width);
  for (Index p = 0; p < k; p += p % kStep == 0 ? 2 : kStep - 2) {
    const float* first = weights + p * width;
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

void Panels::pair_panel(const std::uint16_t* weights, char* to) const {
  const Index k = k_bytes(), width = gemm_.panel.width;
  for (Index p = 0; p < k; p += 4, weights += 2 * width) {
    for (Index i = 0; i < width; ++i) {
      const std::uint16_t pair[] = {weights[i], weights[width + i]};
      std::memcpy(to + ByteLayout::place(p, i, k), pair, sizeof pair);
    }
  }
}

void Panels::stage_bytes(Source from, Strides strides, Index rows, char* to) const {
  const bool is_ready = from.dtype == DType::float32 && strides.column == 1;
  std::vector<float> widened(is_ready ? 0 : k_);
  for (Index row = 0; row < rows; ++row, from = from + strides.row, to += row_bytes()) {
    if (!is_ready) convert_matrix(from, strides, floats(widened.data()), k_, 1, k_);
    const float* values = is_ready ? static_cast<const float*>(from.data) : widened.data();
    const RowScale scale =
        microkernels().bytes->quantize_row(values, k_, reinterpret_cast<std::uint8_t*>(to));
    std::memset(to + k_, 0, row_bytes() - k_);
    std::memcpy(to + k_bytes(), &scale, sizeof scale);
  }
}

void Panels::quantize_panel(const float* weights, std::int8_t* bytes, char* to) const {
  const Index k = k_bytes(), width = gemm_.panel.width;
  const bool in_groups = gemm_.dot && !has_vnni();
  std::vector<float> scales = (in_groups ? largest_groups : largest)(weights, k, width);
  // Rounding adds up to 2 to a group. Without VNNI, oneDNN adds pairs of products in 16 bits.
  const float limit = in_groups ? (ByteLayout::kGroupLimit - 2) / 4 : has_vnni() ? 127 : 63;
  for (float& scale : scales) scale = std::max(scale / limit, std::numeric_limits<float>::min());
  for (Index p = 0; p < k_; ++p) {  // a NaN or an infinity makes its column's scale NaN
    for (Index i = 0; i < width; ++i) scales[i] += weights[p * width + i] * 0;
  }

  std::vector<std::int32_t> sums(width), row(width);
  std::memset(bytes, 0, packed_k() * width);
  for (Index p = 0; p < k_; ++p, weights += width) {
    for (Index i = 0; i < width; ++i) {
      const float steps = weights[i] / scales[i];
      row[i] = static_cast<std::int32_t>(steps == steps ? steps + std::copysign(0.5f, steps) : 0);
      sums[i] += row[i];
    }
    for (Index i = 0; i < width; ++i) {
      bytes[gemm_.dot ? ByteLayout::place(p, i, k) : p * width + i] =
          static_cast<std::int8_t>(row[i]);
    }
  }
  std::memcpy(to + sums_offset_, sums.data(), width * sizeof sums[0]);
  std::memcpy(to + scales_offset(), scales.data(), width * sizeof scales[0]);
}

void Panels::rescale(const char* staged, Index rows, const char* packed, float* tile) const {
  microkernels().bytes->rescale(
      {reinterpret_cast<const std::uint8_t*>(staged) + k_bytes(), row_bytes()},
      {reinterpret_cast<const float*>(packed + scales_offset()),
       reinterpret_cast<const std::int32_t*>(packed + sums_offset_)},
      tile, rows, width());
}

}  // namespace kernelserve
