// Microkernels that reduce along rows: sums, softmax and LayerNorm. Part of microkernels.cpp.
#pragma once

#include "microkernels/formulas.h"

namespace kernelserve {
namespace {

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

KERNELSERVE_INLINE Vector load(const float* x) {
  Vector vector;
  __builtin_memcpy(&vector, x, sizeof vector);
  return vector;
}

// For rows of a few vectors, too short to repay the set-up of a compiler's vector loop.
// Calls body(get, put) across a row, where get(row) reads some of it and put(row, values) writes.
template <class Body>
KERNELSERVE_INLINE void across(Index columns, const Body& body) {
  Index i = 0;
  for (; i + kLanes <= columns; i += kLanes) {
    body([=](const float* row) { return load(row + i); },
         [=](float* row, Vector values) { __builtin_memcpy(row + i, &values, sizeof values); });
  }
  for (; i < columns; ++i) {
    body([=](const float* row) { return row[i]; }, [=](float* row, float x) { row[i] = x; });
  }
}

// Reduces a row with `merge`, which takes vectors and floats alike. Two chains hide its latency.
template <class Merge>
KERNELSERVE_INLINE float reduction(const float* x, Index count, float start, const Merge& merge) {
  Index i = 0;
  if (count >= kLanes) {
    Vector even = load(x), odd = Vector{} + start;
    for (i = kLanes; i + 2 * kLanes <= count; i += 2 * kLanes) {
      even = merge(even, load(x + i));
      odd = merge(odd, load(x + i + kLanes));
    }
    if (i + kLanes <= count) even = merge(even, load(x + i)), i += kLanes;
    even = merge(even, odd);

    using Quad = float __attribute__((vector_size(16)));
    Quad quads[kLanes / 4];
    __builtin_memcpy(quads, &even, sizeof even);
    for (Index quad = 1; quad < kLanes / 4; ++quad) quads[0] = merge(quads[0], quads[quad]);
    start = merge(merge(quads[0][0], quads[0][1]), merge(quads[0][2], quads[0][3]));
  }
  for (; i < count; ++i) start = merge(start, x[i]);
  return start;
}

// Long rows are summed piece by piece into a double, so that error does not grow with length.
KERNELSERVE_INLINE float sum(const float* x, Index count) {
  constexpr Index kPiece = 2048;
  double total = 0;
  for (Index begin = 0; begin < count; begin += kPiece) {
    const Index size = count - begin < kPiece ? count - begin : kPiece;
    total += reduction(x + begin, size, 0, [](auto a, auto b) { return a + b; });
  }
  return static_cast<float>(total);
}

// The sum of term(i).
template <class Term>
KERNELSERVE_INLINE float sum_of(Index count, const Term& term) {
  double total = 0;
  in_pieces(count, [&](Index begin, Index size, auto& scratch) {
    float* terms = scratch[0];
    each(size, [=](Index i) { terms[i] = term(begin + i); });
    total += sum(terms, size);
  });
  return static_cast<float>(total);
}

void sum_rows(const float* x, Index rows, Index columns, float* out) {
  constexpr Index kWide = 128;
  if (columns == 1) {
    *out = sum(x, rows);
    return;
  }
  // Narrow rows are first summed several abreast, to fill the vectors.
  const Index abreast = kWide / columns;
  each(columns, [=](Index i) { out[i] = 0; });
  if (abreast > 1 && rows >= 4 * abreast) {
    float wide[kWide];
    sum_rows(x, rows / abreast, abreast * columns, wide);
    sum_rows(wide, abreast, columns, out);
    x += (rows - rows % abreast) * columns;
    rows %= abreast;
  }
  for (Index row = 0; row < rows; ++row, x += columns) {
    each(columns, [=](Index i) { out[i] += x[i]; });
  }
}

// The maximum may skip a NaN, but its exponential then spoils the sum and with it the whole row.
[[gnu::flatten]] void softmax(const float* x, float* out, Index rows, Index columns, bool log) {
  const Index count = rows * columns;
  for (Index at = 0; at < count; at += columns) {
    const float top =
        reduction(x + at, columns, -kInfinity, [](auto a, auto b) { return a > b ? a : b; });
    each(columns, [=](Index i) { out[at + i] = x[at + i] - top; });
  }
  if (!log) unary(Function::exp, out, out, count);
  for (float* row = out; row < out + count; row += columns) {
    if (log) {
      const float shift = logarithm(sum_of(columns, [=](Index i) { return exponential(row[i]); }));
      each(columns, [=](Index i) { row[i] -= shift; });
    } else {
      const float share = 1 / sum(row, columns);
      each(columns, [=](Index i) { row[i] *= share; });
    }
  }
}

KERNELSERVE_INLINE Moments moments_about(float mean, const float* x, Index columns) {
  return {mean, sum_of(columns, [=](Index i) { return (x[i] - mean) * (x[i] - mean); }) / columns};
}

// Elements that lie close together differ from the first of them by exact amounts.
KERNELSERVE_INLINE Moments moments(const float* x, Index columns) {
  const Moments quick = moments_about(sum(x, columns) / columns, x, columns);
  if (!quick.is_doubtful()) return quick;
  const float first = x[0];
  const float mean = first + sum_of(columns, [=](Index i) { return x[i] - first; }) / columns;
  return magnitude(mean) < kInfinity ? moments_about(mean, x, columns) : quick;
}

[[gnu::flatten]] Moments layer_norm(const float* x, const float* scale, const float* bias,
                                    float* out, Index columns, float epsilon) {
  const Moments row = moments(x, columns);
  const float mean = row.mean, inverse = 1 / __builtin_sqrtf(row.variance + epsilon);
  across(columns, [=](auto get, auto put) {
    auto values = (get(x) - mean) * inverse;
    if (scale) values *= get(scale);
    if (bias) values += get(bias);
    put(out, values);
  });
  return row;
}

[[gnu::flatten]] void layer_norm_grad(const NormGradient& row, Index columns, float epsilon) {
  const float *x = row.x, *grad = row.grad_out, *scale = row.scale;
  float *grad_x = row.grad_x, *grad_scale = row.grad_scale, *grad_bias = row.grad_bias;
  const Moments forward = moments(x, columns);
  const float mean = forward.mean, inverse = 1 / __builtin_sqrtf(forward.variance + epsilon);
  const auto normal = [=](Index i) { return (x[i] - mean) * inverse; };

  // grad_x holds the scaled gradient meanwhile, so that its mean cancels it exactly when it should.
  each(columns, [=](Index i) { grad_x[i] = grad[i] * scale[i]; });
  const float along_ones = sum(grad_x, columns) / columns;
  const float along_normal =
      sum_of(columns, [=](Index i) { return grad_x[i] * normal(i); }) / columns;
  each(columns, [=](Index i) {
    grad_x[i] = (grad_x[i] - along_ones - normal(i) * along_normal) * inverse;
    grad_scale[i] += grad[i] * normal(i);
    grad_bias[i] += grad[i];
  });
}

}  // namespace
}  // namespace kernelserve
