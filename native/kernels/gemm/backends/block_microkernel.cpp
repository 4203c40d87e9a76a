#include "kernels/gemm/backends/block_microkernel.h"

#include <cmath>
#include <cstring>

#include "core/onednn.h"

namespace kernelserve {
namespace {

constexpr Index kStep = BlockLayout::kStep;

// The entry `at` of codes that lie side by side, the earlier in the lower bits.
std::uint8_t code_at(const char* codes, Index bits, Index at) {
  const auto byte = static_cast<std::uint8_t>(codes[at * bits / 8]);
  return bits == 8 ? byte : byte >> at % 2 * 4 & 15;
}

}  // namespace

// Without VNNI, our own codes lose a bit, so that they need fewer instructions. Smaller blocks make
// up for it.
BlockedGemm::BlockedGemm(const BlockQuantization& given, DType precision, Index k, Index n)
    : given_(given), rounds_rows_(precision == DType::int8), k_(k), n_(n) {
  const BlockMicrokernels& table = *microkernels().blocks;
  const bool uses_vnni = table.vnni && has_vnni();
  const Index size = given.bits ? given.size : uses_vnni ? 64 : 32;
  layout_ = {given.bits  ? given.bits
             : uses_vnni ? 8
                         : 7,
             size, ceil_div(k, size),
             !given.zero_points                   ? 0
             : *given.zero_points == DType::uint8 ? 1
                                                  : 4,
             table.strip};
  gemm_ = !rounds_rows_ ? table.floats : uses_vnni ? table.vnni : table.bytes;
}

const char* BlockedGemm::name() const {
  return rounds_rows_ ? "kernelserve:int8_block_gemm" : "kernelserve:float32_block_gemm";
}

Index BlockedGemm::row_bytes() const {
  return layout_.blocks *
         (rounds_rows_ ? layout_.size + sizeof(RowBlock) : layout_.size * sizeof(float));
}

void BlockedGemm::stage(Source from, Strides strides, Index rows, char* to) const {
  const Index padded = layout_.blocks * layout_.size;
  const bool is_ready = from.dtype == DType::float32 && strides.column == 1 && padded == k_;
  std::vector<float> widened(is_ready ? 0 : padded);
  for (Index row = 0; row < rows; ++row, from = from + strides.row, to += row_bytes()) {
    if (!is_ready) convert_matrix(from, strides, floats(widened.data()), k_, 1, k_);
    const float* values = is_ready ? static_cast<const float*>(from.data) : widened.data();
    if (rounds_rows_) {
      microkernels().blocks->quantize_row(layout_, values, to);
    } else {
      std::memcpy(to, values, row_bytes());
    }
  }
}

void BlockedGemm::multiply(const char* staged, Index rows, const char* panel, float* tile) const {
  for (Index at = 0; at < kWidth; at += layout_.strip, panel += layout_.strip_bytes()) {
    gemm_(layout_, {staged, row_bytes()}, rows, panel, {tile + at, kWidth});
  }
}

Index BlockedGemm::block_at(Index column, Index block) const {
  return column / layout_.strip * layout_.strip_bytes() + block * layout_.block_bytes();
}

Index BlockedGemm::codes_at(Index column, Index p) const {
  const Index step = p % layout_.size / kStep * layout_.step_bytes();
  const Index run = layout_.bits == 4 ? 0 : p % kStep * layout_.strip;
  return block_at(column, p / layout_.size) + layout_.codes_offset() + step + run +
         column % layout_.strip * 4;
}

void BlockedGemm::put_step(const std::uint8_t* codes, Index column, Index p, char* panel) const {
  char* to = panel + codes_at(column, p);
  for (Index i = 0; i < 4; ++i) {
    to[i] = static_cast<char>(layout_.bits == 4 ? codes[i] | codes[4 + i] << 4 : codes[i]);
    if (layout_.bits != 4) to[4 * layout_.strip + i] = static_cast<char>(codes[4 + i]);
  }
}

void BlockedGemm::pack(const Weight& weight, DType dtype, Strides strides, Index panel,
                       char* to) const {
  const Index first = panel * kWidth, columns = std::min(kWidth, n_ - first);
  std::memset(to, 0, panel_bytes());
  if (!given_.bits) {
    return quantize_panel(Source{dtype, weight.data} + first * strides.column, strides, columns,
                          to);
  }
  for (Index column = 0; column < columns; ++column)
    copy_column(weight, first + column, column, to);
}

void BlockedGemm::copy_column(const Weight& weight, Index from, Index column, char* panel) const {
  const Index bits = layout_.bits, blocks = layout_.blocks, lane = column % layout_.strip;
  for (Index block = 0; block < blocks; ++block) {
    char* head = panel + block_at(column, block);
    const auto widen = [&](Source all, char* to) {
      microkernels().convert(all + (from * blocks + block), Target{DType::float32, to} + lane, 1);
    };
    widen({given_.scales, weight.scales}, head);
    head += 4 * layout_.strip;
    if (layout_.zero_point_bytes == 4) widen({*given_.zero_points, weight.zero_points}, head);
    if (layout_.zero_point_bytes == 1) {
      const char* own = weight.zero_points + from * ceil_div(blocks * bits, 8);
      head[lane] = static_cast<char>(code_at(own, bits, block));
    }
  }
  const char* own = weight.data + from * blocks * layout_.size * bits / 8;
  for (Index p = 0; p < blocks * layout_.size; p += kStep) {
    std::uint8_t codes[kStep];
    for (Index i = 0; i < kStep; ++i) codes[i] = code_at(own, bits, p + i);
    put_step(codes, column, p, panel);
  }
}

// A NaN or an infinity makes its block's scale NaN.
void BlockedGemm::quantize_panel(Source first, Strides strides, Index columns, char* panel) const {
  const Index size = layout_.size;
  const auto middle = static_cast<float>(layout_.middle());
  std::vector<float> values(size * kWidth);
  for (Index block = 0; block < layout_.blocks; ++block) {
    std::fill(values.begin(), values.end(), 0.0f);
    convert_matrix(first + block * size * strides.row, strides, floats(values.data()), kWidth,
                   std::min(size, k_ - block * size), columns);
    float scales[kWidth] = {}, spoilt[kWidth] = {};
    for (const float* row = values.data(); row < values.data() + size * kWidth; row += kWidth) {
      for (Index i = 0; i < kWidth; ++i) {
        scales[i] = std::max(scales[i], std::fabs(row[i]));
        spoilt[i] += row[i] * 0;
      }
    }
    for (Index column = 0; column < columns; ++column) {
      const float scale = std::max(scales[column] / (middle - 1), 0x1p-126f) + spoilt[column];
      std::memcpy(panel + block_at(column, block) + column % layout_.strip * 4, &scale, 4);
      for (Index p = 0; p < size && scale == scale; p += kStep) {
        std::uint8_t codes[kStep];
        for (Index i = 0; i < kStep; ++i) {
          codes[i] = static_cast<std::uint8_t>(values[(p + i) * kWidth + column] / scale +
                                               (middle + 0.5f));
        }
        put_step(codes, column, block * size + p, panel);
      }
    }
  }
}

void BlockedGemm::read_column(const char* panel, Index column, float* out) const {
  const Index lane = column % layout_.strip;
  for (Index p = 0; p < k_; p += 4) {
    const char* head = panel + block_at(column, p / layout_.size);
    const char* zeros = head + 4 * layout_.strip;
    float scale, zero = static_cast<float>(layout_.middle());
    std::memcpy(&scale, head + 4 * lane, 4);
    if (layout_.zero_point_bytes == 4) std::memcpy(&zero, zeros + 4 * lane, 4);
    if (layout_.zero_point_bytes == 1) zero = code_at(zeros, 8, lane);
    const char* codes = panel + codes_at(column, p);
    for (Index i = 0; i < std::min<Index>(4, k_ - p); ++i) {
      const int code = layout_.bits == 4 ? code_at(codes + i, 4, p / 4 % 2) : code_at(codes, 8, i);
      out[p + i] = (static_cast<float>(code) - zero) * scale;
    }
  }
}

}  // namespace kernelserve
