#include "kernels/elementwise/broadcast.h"

#include <algorithm>

#include "kernels/numbers.h"

namespace kernelserve {
namespace {

// Rows this long amortise a block's overhead by themselves, and then need no shuffles.
constexpr Index kLongRow = 512;
// A run this long fills enough vectors to be looped over where it lies.
constexpr Index kLongRun = 32;

// The source offset of every element of a block, in order.
std::vector<std::int32_t> source_offsets(const Shape& block, const Index* strides) {
  std::vector<std::int32_t> offsets{0};
  for (auto axis = block.size(); axis-- > 0;) {
    const auto inner = offsets.size();
    offsets.resize(inner * block[axis]);
    const auto stride = static_cast<std::int32_t>(strides[axis]);
    for (auto i = inner; i < offsets.size(); ++i) offsets[i] = offsets[i - inner] + stride;
  }
  return offsets;
}

// Eight neighbours are the end of one repeat of the source and the start of the next, so windows
// at their lowest and highest offsets cover them all.
std::vector<Shuffle> make_shuffles(std::vector<std::int32_t> offsets) {
  constexpr int kLanes = Shuffle::kLanes;
  offsets.resize(round_up(offsets.size(), kLanes), offsets.back());
  std::vector<Shuffle> shuffles(offsets.size() / kLanes);
  auto group = offsets.begin();
  for (Shuffle& shuffle : shuffles) {
    const auto [lowest, highest] = std::minmax_element(group, group + kLanes);
    const std::int32_t first = *lowest, second = std::max(first, *highest - kLanes + 1);
    shuffle.windows[0] = first;
    shuffle.windows[1] = second;
    for (std::int32_t& lane : shuffle.lanes) {
      const std::int32_t offset = *group++;
      lane = offset < first + kLanes ? offset - first : offset - second + kLanes;
    }
  }
  return shuffles;
}

}  // namespace

Shape broadcast_strides(const Shape& operand) {
  Shape strides(operand.size());
  Index stride = 1;
  for (auto axis = operand.size(); axis-- > 0; stride *= operand[axis]) {
    strides[axis] = operand[axis] == 1 ? 0 : stride;
  }
  return strides;
}

void merge_dimensions(Shape& shape, std::vector<Shape>& strides) {
  std::size_t kept = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Index size = shape[axis];
    if (size == 1) continue;
    const bool joins = kept > 0 && std::all_of(strides.begin(), strides.end(), [&](const Shape& s) {
                         return s[kept - 1] == s[axis] * size;
                       });
    if (!joins) shape[kept++] = 1;
    shape[kept - 1] *= size;
    for (Shape& each : strides) each[kept - 1] = each[axis];
  }
  shape.resize(std::max<std::size_t>(kept, 1), 1);
  for (Shape& each : strides) each.resize(shape.size(), 0);
}

Broadcast::Broadcast(const std::vector<Shape>& operands, const Shape& shape) {
  Shape merged = shape;
  std::vector<Shape> strides;
  for (const Shape& operand : operands) strides.push_back(broadcast_strides(operand));
  merge_dimensions(merged, strides);

  auto cut = merged.size() - 1;
  slice_ = 1;
  while (cut > 0 && merged.back() < kLongRow && slice_ * merged[cut] <= kBlock) {
    slice_ *= merged[cut--];
  }
  outer_.assign(merged.begin(), merged.begin() + cut);
  slices_ = merged[cut];
  slices_per_block_ = std::min(slices_, kBlock / slice_);
  blocks_per_outer_ = ceil_div(slices_, slices_per_block_);
  Shape block(merged.begin() + cut, merged.end());
  block[0] = slices_per_block_;

  for (const Shape& each : strides) {
    Reading operand{Case::spread, Shape(each.begin(), each.begin() + cut), each[cut], 1, {}};
    for (auto axis = cut + 1; axis < merged.size(); ++axis) {
      operand.slice_span += (merged[axis] - 1) * each[axis];
    }
    const Index span = (slices_per_block_ - 1) * operand.slice_stride + operand.slice_span;
    if (span == 1 || (span == slice_ && span == operand.slice_span && span >= kLongRun)) {
      operand.kind = Case::repeated;
    } else if (span == block_size()) {
      operand.kind = Case::same;
    } else {
      operand.shuffles = make_shuffles(source_offsets(block, &each[cut]));
    }
    operands_.push_back(std::move(operand));
  }
}

Broadcast::Position Broadcast::locate(Index block) const {
  const Index outer = block / blocks_per_outer_;
  const Index first = block % blocks_per_outer_ * slices_per_block_;
  const Index slices = std::min(slices_per_block_, slices_ - first);
  return {outer, first, slices, (outer * slices_ + first) * slice_, slices * slice_};
}

Index Broadcast::offset_of(int operand, const Position& position) const {
  const Reading& each = operands_[operand];
  return strided_offset(position.outer, outer_, each.outer_strides) +
         position.first_slice * each.slice_stride;
}

// The whole table is applied even for a short last block, since the next block may reuse it.
template <class T>
void Broadcast::spread(int operand, const Position& position, Source source, T* scratch,
                       T* out) const {
  const Reading& each = operands_[operand];
  const NumberMicrokernels<T>& vector = microkernels_for<T>();
  vector.convert(source, {kDType<T>, scratch},
                 (position.slices - 1) * each.slice_stride + each.slice_span);
  vector.shuffle(scratch, each.shuffles.data(), static_cast<Index>(each.shuffles.size()), out);
}
template void Broadcast::spread(int, const Position&, Source, float*, float*) const;
template void Broadcast::spread(int, const Position&, Source, double*, double*) const;
template void Broadcast::spread(int, const Position&, Source, Int64*, Int64*) const;

Index Broadcast::held_bytes() const {
  Index bytes = 0;
  for (const Reading& each : operands_) bytes += 256 + each.shuffles.size() * sizeof(Shuffle);
  return bytes;
}

}  // namespace kernelserve
