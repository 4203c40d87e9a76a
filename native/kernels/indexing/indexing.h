// Kernels that pick and place elements of any dtype, exactly. Indices are checked on every run,
// and a negative one counts from the end.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

// Throws InvalidValue unless the indices, which are tuples, lie within these sizes.
void check_tuples(const Buffer& indices, const Shape& sizes);

// x [outer, size, inner], indices -> [outer, indices, inner]
KernelPtr make_take(Index outer, Index size, Index inner, DType dtype);

// indices [*shape, sizes.size()] -> int64 `shape`: the offset of each position by `strides`, plus
// that of its tuple of indices by `steps`.
KernelPtr make_locate(const Shape& shape, const Shape& strides, const Shape& sizes,
                      const Shape& steps);

enum class Combine { none, add, mul, max, min, mean };
// x [height, width], rows from make_locate, updates [rows, width] -> x with the updates, made in
// their order. Only `none` takes halves and bools. Integers wrap, and NaN wins. A mean
// includes x, and rounds integers down.
KernelPtr make_scatter(Index height, Index width, DType dtype, Combine combine);

// x [outer, size, inner] -> values?, int64 indices?, both [outer, k, inner] and best first.
KernelPtr make_top_k(Index outer, Index size, Index inner, Index k, bool largest, DType dtype);

enum class PadMode { constant, reflect, replicate, circular };
// x, value? -> out. Negative pads crop first. The value has x's dtype, and is zero if absent.
KernelPtr make_pad(const Shape& shape, const Shape& before, const Shape& after, PadMode mode,
                   DType dtype);

// logits [count], float64 (temperature, top_k, top_p, a number in [0, 1), a flag), ids -> the id
// that the number draws, or at a temperature of 0 the first of the likeliest. A top_k of 0 is no
// limit. The ids are banned, or with the flag are the only ones allowed.
KernelPtr make_sample(Index count);

// start, step -> start + step * [0, count). All are int64, which wraps, or all float64.
KernelPtr make_range(Index count, DType dtype);

}  // namespace kernelserve
