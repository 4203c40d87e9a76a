// How both sides of a GEMM are laid out for the primitives.
#include <cstring>
#include <numeric>

#include "core/threads.h"
#include "kernels/gemm/panels.h"

namespace kernelserve {
namespace {

bool survives(DType half, const float* values, Index count) {
  constexpr Index kPiece = 1024;
  std::uint16_t narrow[kPiece];
  float back[kPiece];
  for (Index at = 0; at < count; at += kPiece) {
    const Index size = std::min(kPiece, count - at);
    microkernels().convert(floats(values + at), {half, narrow}, size);
    microkernels().convert({half, narrow}, floats(back), size);
    if (std::memcmp(values + at, back, size * sizeof(float)) != 0) return false;
    if (at % kStage == 0) throw_if_cancelled();
  }
  return true;
}

// The 16-bit dtype that holds every element of the tensor, or else float32. Many float32 files are
// made from 16-bit weights. A variable's next values may not fit.
DType narrowest(const Resident& tensor, DType dtype) {
  if (dtype == DType::bfloat16 || dtype == DType::float16) return dtype;
  if (dtype != DType::float32 || tensor.is_variable()) return DType::float32;
  if (const std::optional<DType> known = tensor.narrowest) return *known;
  tensor.throw_if_released();
  DType found = DType::float32;
  for (const DType half : {DType::bfloat16, DType::float16}) {
    const auto* values = reinterpret_cast<const float*>(tensor.data());
    if (found == DType::float32 && survives(half, values, tensor.bytes() / sizeof(float)))
      found = half;
  }
  tensor.narrowest = found;
  return found;
}

// Whether neighbouring weights of [K, width], times any bytes, could add up to more than 16 bits.
bool can_saturate(const std::int8_t* weights, Index k, Index width) {
  int largest = 0;
  for (Index p = 0; p < k; p += 2, weights += 2 * width) {
    // Weights of opposite signs are safe, and never add up to more than the limit.
    for (Index i = 0; i < width; ++i)
      largest = std::max(largest, std::abs(weights[i] + weights[width + i]));
  }
  return largest > ByteLayout::kGroupLimit;
}

// [K, width] to strips in which each column has kRun of K side by side.
template <Index kRun>
void interleave(const std::int8_t* weights, Index k, Index width, char* __restrict to) {
  constexpr Index kStrip = ByteLayout::kStrip;
  for (Index column = 0; column < width; column += kStrip) {
    for (Index p = 0; p < k; p += kRun, to += kRun * kStrip) {
      for (Index i = 0; i < kStrip; ++i) {
        for (Index j = 0; j < kRun; ++j) to[i * kRun + j] = weights[(p + j) * width + column + i];
      }
    }
  }
}

}  // namespace

void Panels::stage(Source from, Strides strides, Index rows, char* to, std::int32_t* sums) const {
  if (gemm_.blocks) return gemm_.blocks->stage(from, strides, rows, to);
  if (quantizes()) return stage_bytes(from, strides, rows, to);
  if (is_integer()) return stage_integers(from, strides, rows, to, sums);
  const Index filled = k_ * item_size(computed());
  for (Index row = 0; filled < row_bytes() && row < rows; ++row) {
    std::memset(to + row * row_bytes() + filled, 0, row_bytes() - filled);
  }
  convert_matrix(from, strides, {computed(), to}, packed_k(), rows, k_);
}

void Panels::stage_integers(Source from, Strides strides, Index rows, char* to,
                            std::int32_t* sums) const {
  const Index k = k_, padded = packed_k(), stride = row_bytes();
  copy_matrix(from, strides, to, {stride, 1}, rows, k);
  for (Index row = 0; row < rows; ++row) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(to) + row * stride;
    if (from.dtype == DType::int8) {
      for (Index at = 0; at < k; ++at) bytes[at] ^= 0x80;
    }
    std::fill(bytes + k, bytes + padded, 0);
    if (sums) sums[row] = std::accumulate(bytes, bytes + k, 0);
    if (gemm_.widens) std::copy_n(bytes, padded, reinterpret_cast<std::uint16_t*>(bytes + padded));
  }
}

void Panels::pack_integers(std::int8_t* weights, char* to) const {
  const Index k = packed_k(), width = gemm_.panel.width;
  if (source_.dtype == DType::uint8) {
    std::for_each(weights, weights + k_ * width, [](std::int8_t& byte) { byte ^= INT8_MIN; });
  }
  std::vector<std::int32_t> sums(width);
  for (Index p = 0; p < k_; ++p) {
    std::transform(sums.begin(), sums.end(), weights + p * width, sums.begin(), std::plus<>());
  }
  std::memcpy(to + sums_offset_, sums.data(), width * sizeof sums[0]);
  if (!gemm_.dot) return;
  const bool widens =
      gemm_.widens && (!microkernels().bytes->unpaired || can_saturate(weights, k, width));
  if (gemm_.widens) to[widens_offset()] = widens;
  (widens ? interleave<2> : interleave<4>)(weights, k, width, to);
}

void Panels::for_each_run(Index panel, const std::function<void(Index, Index, Index)>& body) const {
  const Index per_group = n_ / groups(), run = width() / groups(), first = panel * run;
  for (Index group = 0; group < groups(); ++group) {
    body(source_.group_order[group] * per_group + first, group * run,
         std::min(run, per_group - first));
  }
}

std::vector<float> Panels::arrange(const float* values, bool repeated) const {
  std::vector<float> arranged(count() * width(), values && repeated ? *values : 0);
  for (Index panel = 0; values && !repeated && panel < count(); ++panel) {
    for_each_run(panel, [&](Index from, Index to, Index size) {
      std::copy_n(values + from, size, &arranged[panel * width() + to]);
    });
  }
  return arranged;
}

Index Panels::reorder_scratch_bytes() const {
  return reorder() ? sums_offset_ + round_up(reorder()->scratchpad_bytes(), kCacheLine) : 0;
}

Index Panels::pack_scratch_bytes() const {
  return reorder_scratch_bytes() + (quantizes() || gemm_.dot ? packed_k() * width() * 4 : 0);
}

void Panels::pack(const Weight& weight, Index panel, char* to, char* scratch, int worker) const {
  if (gemm_.blocks) return gemm_.blocks->pack(weight, source_.dtype, source_.strides, panel, to);
  const Source matrix = Source{source_.dtype, weight.data} + panel / count() * k_ * n_;
  const bool interleaves = gemm_.dot && !quantizes();
  char* const plain = reorder() || interleaves ? scratch : to;
  const Target dense = quantizes() ? Target{DType::float32, scratch + reorder_scratch_bytes()}
                                   : Target{is_integer() ? source_.dtype : computed(), plain};
  const bool has_padding = (panel % count() + 1) * width() > n_;
  if (has_padding || packed_k() != k_) {
    std::memset(dense.data, 0, packed_k() * width() * item_size(dense.dtype));
  }
  for_each_run(panel % count(), [&](Index from, Index at, Index size) {
    convert_matrix(matrix + from * source_.strides.column, source_.strides, dense + at, width(), k_,
                   size);
  });

  if (quantizes()) {
    quantize_panel(static_cast<float*>(dense.data), reinterpret_cast<std::int8_t*>(plain), to);
  } else if (is_integer()) {
    pack_integers(static_cast<std::int8_t*>(dense.data), to);
  } else if (interleaves) {
    pair_panel(static_cast<std::uint16_t*>(dense.data), to);
  }
  if (reorder()) reorder()->run(worker, {scratch, to}, scratch + sums_offset_);
}

void Panels::fill(const Weight& weight, DType stored, char* to) const {
  const Index wide_bytes = stored == DType::float32 ? 0 : panel_bytes_;
  const Index elements = panel_bytes_ / sizeof(float);
  const Scratch scratches(wide_bytes + pack_scratch_bytes());
  parallel_for(source_.matrices * count(), 2 * k_ * width() * kCostPerElement,
               [&](Index begin, Index end, int worker) {
                 char* const wide = scratches.of(worker);
                 for (Index panel = begin; panel < end; ++panel) {
                   const Target own = Target{stored, to} + panel * elements;
                   pack(weight, panel, wide_bytes ? wide : static_cast<char*>(own.data),
                        wide + wide_bytes, worker);
                   if (wide_bytes) microkernels().convert({DType::float32, wide}, own, elements);
                 }
               });
}

std::shared_ptr<Block> Panels::pack_all(const Weight& weight) const {
  auto block = std::make_shared<Block>(pack_bytes());
  fill(weight, DType::float32, block->data());
  return block;
}

std::shared_ptr<Block> Panels::resident_pack(const Buffer& buffer) const {
  if (!buffer.resident) return nullptr;
  return buffer.resident->pack(pack_key_, pack_bytes(),
                               [&](char* to) { fill(buffer.data, DType::float32, to); });
}

Pack Panels::smallest_pack(const Buffer& y, const Buffer* scales, const Buffer* zero_points) const {
  if (!y.resident) return {};
  const DType stored = gemm_.microkernel ? narrowest(*y.resident, source_.dtype) : DType::float32;
  const Index panel_bytes = panel_bytes_ / sizeof(float) * item_size(stored);
  if (stored == DType::float32 && !gemm_.blocks) return {resident_pack(y), panel_bytes};

  PackLayout key;
  key.reserve(pack_key_.size() + 3);
  key.insert(key.end(), pack_key_.begin(), pack_key_.end());
  if (gemm_.blocks) key.pop_back();  // which says how rows are staged, and not how y is packed
  key.push_back(static_cast<Index>(stored));
  for (const Buffer* part : {scales, zero_points}) {
    if (!part || !gemm_.blocks) continue;
    if (!part->resident || part->resident->is_variable()) return {};
    key.push_back(part->resident->serial());
  }
  const auto make = [&](char* to) { fill({y, scales, zero_points}, stored, to); };
  return {y.resident->pack(key, source_.matrices * count() * panel_bytes, make), panel_bytes,
          stored};
}

}  // namespace kernelserve
