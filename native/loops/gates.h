// An LSTM's gates. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

// Each gate is laid out as a plane of its own, so that an activation is one long loop.
[[gnu::flatten]] void any_cell(LstmCell step, LstmActivations activations) {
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

// The usual activations take one pass, in registers.
template <bool kPeepholes>
[[gnu::flatten]] void usual_cell(const LstmCell& step) {
  const Index units = step.units;
  const float *bias = step.bias, *peepholes = step.peepholes;
  for (Index row = 0; row < step.rows; ++row) {
    const float* from_input = step.from_input + 4 * row * units;
    const float* from_hidden = step.from_hidden + 4 * row * units;
    float *cell = step.cell + row * units, *hidden = step.hidden.data + row * step.hidden.stride;
    each(step.hidden_units, [=](Index i) {
      const auto sum = [=](Index gate) {
        const Index at = gate * units + i;
        return from_input[at] + from_hidden[at] + bias[at];
      };
      const auto peeping = [=](Index gate, Index peephole, float c) {
        return sigmoid(kPeepholes ? sum(gate) + peepholes[peephole * units + i] * c : sum(gate));
      };
      const float c =
          peeping(1, 1, cell[i]) * cell[i] + peeping(0, 0, cell[i]) * hyperbolic_tangent(sum(2));
      cell[i] = c;
      hidden[i] = peeping(3, 2, c) * hyperbolic_tangent(c);
    });
    if (!step.copies) continue;
    float* copy = step.copies[row] + step.copy_offset;
    across(step.hidden_units, [=](auto get, auto put) { put(copy, get(hidden)); });
  }
}

void lstm_cell(LstmCell step, LstmActivations activations) {
  if (activations.gate != Function::sigmoid || activations.candidate != Function::tanh ||
      activations.cell != Function::tanh) {
    return any_cell(step, activations);
  }
  return step.peepholes ? usual_cell<true>(step) : usual_cell<false>(step);
}

}  // namespace
}  // namespace kernelserve
