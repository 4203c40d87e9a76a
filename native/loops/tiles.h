// What happens to a product's tile while it is still in the cache. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

// Even and odd rows have sums of their own, or each addition would wait for the one before.
template <Index kVectors>
void row_product_of(const float* x, const float* y, Index depth, Index stride, float* out) {
  Vector even[kVectors] = {}, odd[kVectors] = {};
  Index k = 0;
  for (; k + 2 <= depth; k += 2, y += 2 * stride) {
    for (Index v = 0; v < kVectors; ++v) even[v] += x[k] * load(y + v * kLanes);
    for (Index v = 0; v < kVectors; ++v) odd[v] += x[k + 1] * load(y + stride + v * kLanes);
  }
  for (Index v = 0; v < kVectors; ++v) {
    if (k < depth) even[v] += x[k] * load(y + v * kLanes);
    even[v] += odd[v];
  }
  __builtin_memcpy(out, even, sizeof even);
}

void row_product(const float* x, Rows<const float> y, Index depth, Index columns, float* out) {
  Index at = 0;
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) {
    row_product_of<4>(x, y.data + at, depth, y.stride, out + at);
  }
  const Index vectors = (columns - at) / kLanes;
  if (vectors == 3) row_product_of<3>(x, y.data + at, depth, y.stride, out + at);
  if (vectors == 2) row_product_of<2>(x, y.data + at, depth, y.stride, out + at);
  if (vectors == 1) row_product_of<1>(x, y.data + at, depth, y.stride, out + at);
  for (at += vectors * kLanes; at < columns; ++at) {
    out[at] = sum_of(depth, [=](Index k) { return x[k] * y.data[k * y.stride + at]; });
  }
}

[[gnu::flatten]] void finish_tile(Rows<const float> tile, const float* bias,
                                  Rows<const float> residual, Rows<float> out, Index rows,
                                  Index columns) {
  for (Index row = 0; row < rows; ++row) {
    across(columns, [=](auto get, auto put) {
      auto values = get(tile.data + row * tile.stride);
      if (bias) values += get(bias);
      if (residual.data) values += get(residual.data + row * residual.stride);
      put(out.data + row * out.stride, values);
    });
  }
}

// Doubles hold these integers exactly.
template <class Out, class Narrow>
void dequantize_as(const Dequantization& terms, Rows<const float> tile, void* out, Index out_stride,
                   Index rows, Index columns, const Narrow& narrow) {
  const std::int32_t* column_sums = terms.column_sums;
  const float* scales = terms.column_scales;
  const double x_zero = terms.x_zero_point;
  for (Index row = 0; row < rows; ++row) {
    const float* sums = tile.data + row * tile.stride;
    Out* values = static_cast<Out*>(out) + row * out_stride;
    const double row_term =
        terms.row_sums ? terms.y_zero_point * (terms.row_sums[row] - terms.depth * x_zero) : 0;
    each(columns, [=](Index i) {
      const auto product = static_cast<std::int32_t>(bits_of(sums[i]));
      values[i] = narrow((product - x_zero * column_sums[i] - row_term) * scales[i]);
    });
  }
}

template <class T, T kHighest>
T nearest(double x) {
  constexpr double kBound = static_cast<double>(kHighest / 2 + 1) * 2;
  const double whole = __builtin_rint(x == x ? x : 0);
  return whole >= kBound ? kHighest : static_cast<T>(whole < -kBound ? -kBound : whole);
}

void dequantize_tile(const Dequantization& terms, Rows<const float> tile, Target out, Index stride,
                     Index rows, Index columns) {
  const auto as = [&](auto narrow) {
    dequantize_as<decltype(narrow(0.0))>(terms, tile, out.data, stride, rows, columns, narrow);
  };
  switch (out.dtype) {
    case DType::int32:
      return as([](double x) { return nearest<std::int32_t, INT32_MAX>(x); });
    case DType::int64:
      return as([](double x) { return nearest<std::int64_t, INT64_MAX>(x); });
    case DType::float64:
      return as([](double x) { return x; });
    default:
      return as([](double x) { return static_cast<float>(x); });
  }
}

// Each gate is laid out as a plane of its own, so that an activation is one long loop.
[[gnu::flatten]] void lstm_cell(LstmCell step, LstmActivations activations) {
  const Index rows = step.rows, units = step.units, plane = rows * units;
  float *cell = step.cell, *input = step.planes, *forget = input + plane;
  float *candidate = forget + plane, *output = candidate + plane;

  const auto sum_gate = [=](Index gate, Index peephole, float* to) {
    const float* weights =
        step.peepholes && peephole >= 0 ? step.peepholes + peephole * units : nullptr;
    for (Index row = 0; row < rows; ++row) {
      const Index at = (4 * row + gate) * units;
      across(units, [&](auto get, auto put) {
        auto z =
            get(step.from_input + at) + get(step.from_hidden + at) + get(step.bias + gate * units);
        if (weights) z += get(weights) * get(cell + row * units);
        put(to + row * units, z);
      });
    }
  };

  sum_gate(0, 0, input);
  sum_gate(1, 1, forget);
  sum_gate(2, -1, candidate);
  unary(activations.gate, input, input, 2 * plane);
  unary(activations.candidate, candidate, candidate, plane);
  across(plane, [=](auto get, auto put) {
    put(cell, get(forget) * get(cell) + get(input) * get(candidate));
  });
  sum_gate(3, 2, output);
  unary(activations.gate, output, output, plane);
  unary(activations.cell, cell, input, plane);
  for (Index row = 0; row < rows; ++row) {
    float* hidden = step.hidden.data + row * step.hidden.stride;
    float* copy = step.copies ? step.copies[row] + step.copy_offset : nullptr;
    across(step.hidden_units, [=](auto get, auto put) {
      const auto h = get(input + row * units) * get(output + row * units);
      put(hidden, h);
      if (copy) put(copy, h);
    });
  }
}

}  // namespace
}  // namespace kernelserve
