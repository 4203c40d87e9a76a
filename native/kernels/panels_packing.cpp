// How both sides of a product are laid out for the primitives.
#include <cstring>
#include <numeric>

#include "core/threads.h"
#include "kernels/panels.h"

namespace kernelserve {

void Panels::stage(Source from, Strides strides, Index rows, char* to, std::int32_t* sums) const {
  if (quantizes()) return stage_bytes(from, strides, rows, to);
  const Index filled = spacing_ * depth_ * item_size(computed_);
  for (Index row = 0; filled < row_bytes() && row < rows; ++row) {
    std::memset(to + row * row_bytes() + filled, 0, row_bytes() - filled);
  }
  if (!is_integer()) {
    convert_matrix(from, strides, {computed_, to}, packed_depth_, rows, depth_);
    return;
  }
  copy_matrix(from, strides, to, {packed_depth_, 1}, rows, depth_);
  const Index depth = depth_;
  for (Index row = 0; row < rows; ++row) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(to) + row * packed_depth_;
    if (from.dtype == DType::int8) {
      for (Index at = 0; at < depth; ++at) bytes[at] ^= 0x80;
    }
    if (sums) sums[row] = std::accumulate(bytes, bytes + depth, 0);
    // Spreads the row out from its end, a piece at a time, with a zero after every element.
    for (Index end = spacing_ == 1 ? 0 : depth; end > 0;) {
      std::uint16_t pairs[256];
      const Index size = std::min<Index>(end, std::size(pairs));
      end -= size;
      std::copy_n(bytes + end, size, pairs);
      std::memcpy(bytes + 2 * end, pairs, 2 * size);
    }
  }
}

void Panels::for_each_run(Index panel, const std::function<void(Index, Index, Index)>& body) const {
  const Index per_group = columns_ / groups(), run = width_ / groups(), first = panel * run;
  for (Index group = 0; group < groups(); ++group) {
    body(source_.group_order[group] * per_group + first, group * run,
         std::min(run, per_group - first));
  }
}

std::vector<float> Panels::arrange(const float* values, bool repeated) const {
  std::vector<float> arranged(count_ * width_, values && repeated ? *values : 0);
  for (Index panel = 0; values && !repeated && panel < count_; ++panel) {
    for_each_run(panel, [&](Index from, Index to, Index size) {
      std::copy_n(values + from, size, &arranged[panel * width_ + to]);
    });
  }
  return arranged;
}

Index Panels::reorder_scratch_bytes() const {
  return reorder_ ? sums_offset_ + round_up(reorder_->scratchpad_bytes(), kCacheLine) : 0;
}

Index Panels::pack_scratch_bytes() const {
  return reorder_scratch_bytes() + (quantizes() || dot_loop_ ? packed_depth_ * width_ * 4 : 0);
}

void Panels::pack(const char* data, Index panel, char* to, char* scratch, int worker) const {
  const Source matrix = Source{source_.dtype, data} + panel / count_ * depth_ * columns_;
  const bool pairs = dot_loop_ && !quantizes();
  char* const plain = reorder_ || pairs ? scratch : to;
  const Target dense = quantizes() ? Target{DType::float32, scratch + reorder_scratch_bytes()}
                                   : Target{is_integer() ? source_.dtype : computed_, plain};
  const Index row_stride = spacing_ * width_;
  const bool has_padding = (panel % count_ + 1) * width_ > columns_;
  if (has_padding || packed_depth_ != depth_) {
    std::memset(dense.data, 0, packed_depth_ * width_ * item_size(dense.dtype));
  }
  for_each_run(panel % count_, [&](Index from, Index at, Index size) {
    convert_matrix(matrix + from * source_.strides.column, source_.strides, dense + at, row_stride,
                   depth_, size);
  });

  if (quantizes()) {
    quantize_panel(static_cast<float*>(dense.data), reinterpret_cast<std::int8_t*>(plain), to);
  } else if (pairs) {
    pair_panel(static_cast<std::uint16_t*>(dense.data), to);
  } else if (is_integer()) {
    std::vector<std::int32_t> sums(width_);
    auto* row = static_cast<std::int8_t*>(dense.data);
    for (Index each = 0; each < depth_; ++each, row += row_stride) {
      if (source_.dtype == DType::uint8) {
        std::for_each(row, row + width_, [](std::int8_t& byte) { byte ^= INT8_MIN; });
      }
      std::transform(sums.begin(), sums.end(), row, sums.begin(), std::plus<>());
    }
    std::memcpy(to + sums_offset_, sums.data(), width_ * sizeof sums[0]);
  }
  if (reorder_) reorder_->run(worker, {scratch, to}, scratch + sums_offset_);
}

void Panels::fill(const char* data, char* to) const {
  const Scratch scratches(pack_scratch_bytes());
  parallel_for(source_.matrices * count_, 2 * depth_ * width_ * kCostPerElement,
               [&](Index begin, Index end, int worker) {
                 for (Index panel = begin; panel < end; ++panel) {
                   pack(data, panel, to + panel * panel_bytes_, scratches.of(worker), worker);
                 }
               });
}

std::shared_ptr<Block> Panels::pack_all(const char* data) const {
  auto block = std::make_shared<Block>(pack_bytes());
  fill(data, block->data());
  return block;
}

std::shared_ptr<Block> Panels::resident_pack(const Buffer& buffer) const {
  if (!buffer.resident) return nullptr;
  return buffer.resident->pack(pack_key_, pack_bytes(), [&](char* to) { fill(buffer.data, to); });
}

}  // namespace kernelserve
