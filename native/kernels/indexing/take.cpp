// Following indices. Every form of gathering is a row number for each index, then a move of rows.
#include "kernels/elementwise/broadcast.h"
#include "kernels/function_kernel.h"
#include "kernels/indexing/indexing.h"
#include "kernels/indexing/moving.h"

namespace kernelserve {
namespace {

// The cost of an element that is found through an index.
constexpr Index kCostPerIndex = 4 * kCostPerElement;

Index from_front(Index index, Index size) { return index + (index < 0) * size; }

template <class T>
void take(const T* x, Index outer, Index size, Index inner, const Buffer& buffer, T* out) {
  const Index *indices = buffer.as<Index>(), count = buffer.count<Index>();
  if (inner == 1) {
    return parallel_row_parts(outer, count, kCostPerIndex, [=](Index row, Index begin, Index end) {
      for (Index at = begin; at < end; ++at) {
        out[row * count + at] = x[row * size + from_front(indices[at], size)];
      }
    });
  }
  if (inner == 0) return;
  const Index cost = kCostPerElement + 8 * kCostPerIndex / inner;
  parallel_row_parts(outer * count, inner, cost, [=](Index row, Index begin, Index end) {
    const T* from = x + (row / count * size + from_front(indices[row % count], size)) * inner;
    std::copy(from + begin, from + end, out + row * inner + begin);
  });
}

}  // namespace

// One thread checks them all, so that the error always names the same one.
void check_tuples(const Buffer& buffer, const Shape& sizes) {
  const Index* indices = buffer.as<Index>();
  const Index count = buffer.count<Index>(), depth = static_cast<Index>(sizes.size());
  for (Index entry = 0; entry < depth; ++entry) {
    const Index size = sizes[entry];
    in_stages(count, kStage * depth, [&](Index begin, Index end) {
      for (Index at = begin + entry; at < end; at += depth) {
        if (indices[at] < -size || indices[at] >= size) {
          throw InvalidValue("indices must lie in [" + std::to_string(-size) + ", " +
                             std::to_string(size) + "), but element " + std::to_string(at) +
                             " is " + std::to_string(indices[at]));
        }
      }
    });
  }
}

KernelPtr make_take(Index outer, Index size, Index inner, DType dtype) {
  return function_kernel("kernelserve:take", [=, sizes = Shape{size}](Arguments& arguments) {
    const Buffer& indices = arguments[1];
    check_tuples(indices, sizes);
    const Target out = arguments.allocate(0, dtype, outer * indices.count<Index>() * inner);
    with_bits(dtype, [&](auto bits) {
      using T = decltype(bits);
      take(arguments[0].as<T>(), outer, size, inner, indices, static_cast<T*>(out.data));
    });
  });
}

KernelPtr make_locate(const Shape& shape, const Shape& strides, const Shape& sizes,
                      const Shape& steps) {
  Shape outer = shape;
  std::vector<Shape> merged{strides};
  merge_dimensions(outer, merged);
  Shape outer_strides = merged[0];
  const Index width = outer.back(), stride = outer_strides.back();
  outer.pop_back();
  outer_strides.pop_back();

  return function_kernel("kernelserve:locate", [=](Arguments& arguments) {
    check_tuples(arguments[0], sizes);
    const Index rows = element_count(outer), depth = static_cast<Index>(sizes.size());
    auto* out = static_cast<Index*>(arguments.allocate(0, DType::int64, rows * width).data);
    parallel_row_parts(rows, width, kCostPerIndex, [&](Index row, Index begin, Index end) {
      const Index start = strided_offset(row, outer, outer_strides);
      const Index* tuples = arguments[0].as<Index>() + row * width * depth;
      Index* offsets = out + row * width;
      for (Index at = begin, step = stride; at < end; ++at) offsets[at] = start + at * step;
      for (Index entry = 0, apart = depth; entry < apart; ++entry) {
        const Index size = sizes[entry], step = steps[entry];
        for (Index at = begin; at < end; ++at) {
          offsets[at] += from_front(tuples[at * apart + entry], size) * step;
        }
      }
    });
  });
}

}  // namespace kernelserve
