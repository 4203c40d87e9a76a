// The gates of the LSTM and the GRU. Part of loops.cpp.
#pragma once

#include "loops/rows.h"

namespace kernelserve {
namespace {

KERNELSERVE_INLINE float* row_of(const NextHidden& hidden, Index row) {
  return hidden.state.data + row * hidden.state.stride;
}

KERNELSERVE_INLINE void copy_row(const NextHidden& hidden, Index row) {
  if (!hidden.copies) return;
  const float* from = row_of(hidden, row);
  float* to = hidden.copies[row] + hidden.copy_offset;
  across(hidden.units, [=](auto get, auto put) { put(to, get(from)); });
}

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
    float* hidden = row_of(step.hidden, row);
    across(step.hidden.units, [=](auto get, auto put) {
      put(hidden, get(input + row * units) * get(output + row * units));
    });
    copy_row(step.hidden, row);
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
    float *cell = step.cell + row * units, *hidden = row_of(step.hidden, row);
    each(step.hidden.units, [=](Index i) {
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
    copy_row(step.hidden, row);
  }
}

void lstm_cell(LstmCell step, LstmActivations activations) {
  if (activations.gate != Function::sigmoid || activations.candidate != Function::tanh ||
      activations.cell != Function::tanh) {
    return any_cell(step, activations);
  }
  return step.peepholes ? usual_cell<true>(step) : usual_cell<false>(step);
}

template <class Gate, class Candidate>
KERNELSERVE_INLINE void gru_rows(const GruCell& step, Gate gate, Candidate candidate) {
  const Index units = step.units, stride = step.hidden.state.stride;
  const Index gates = step.part == GruPart::whole ? 3 : step.part == GruPart::gates ? 2 : 1;
  const float *bias = step.bias, *bias_h = step.bias_h;
  for (Index row = 0; row < step.rows; ++row) {
    const float *from_input = step.from_input + 3 * row * units, *h = step.h + row * stride;
    const float* from_hidden = step.from_hidden + gates * row * units;
    float* next = row_of(step.hidden, row);
    const auto gate_at = [=](Index at) {
      return gate(from_input[at] + bias[at] + from_hidden[at] + bias_h[at]);
    };
    const auto finish = [=](Index i, float z, float hidden_term) {
      const float n = candidate(from_input[2 * units + i] + bias[2 * units + i] + hidden_term);
      next[i] = (1 - z) * n + z * h[i];
    };

    if (step.part == GruPart::gates) {
      float* reset_h = step.reset_h + row * stride;
      each(step.hidden.units, [=](Index i) {
        reset_h[i] = gate_at(i) * h[i];
        next[i] = gate_at(units + i);
      });
      continue;
    }
    if (step.part == GruPart::whole) {
      each(step.hidden.units, [=](Index i) {
        const Index at = 2 * units + i;
        finish(i, gate_at(units + i), gate_at(i) * (from_hidden[at] + bias_h[at]));
      });
    } else {
      each(step.hidden.units,
           [=](Index i) { finish(i, next[i], from_hidden[i] + bias_h[2 * units + i]); });
    }
    copy_row(step.hidden, row);
  }
}

// Any of a cell's activations. It computes them all, so that one vector loop serves every choice.
struct AnyActivation {
  KERNELSERVE_INLINE float operator()(float x) const {
    const float curved = function == Function::sigmoid ? sigmoid(x) : hyperbolic_tangent(x);
    const float straight = x < floor ? floor : x;
    return is_curved ? curved : straight;
  }

  Function function;
  int is_curved = function == Function::sigmoid || function == Function::tanh;
  float floor = function == Function::relu ? 0 : -kInfinity;
};

[[gnu::flatten]] void gru_cell(const GruCell& step, GruActivations activations) {
  if (activations.gate != Function::sigmoid || activations.candidate != Function::tanh) {
    return gru_rows(step, AnyActivation{activations.gate}, AnyActivation{activations.candidate});
  }
  gru_rows(step, [](float x) { return sigmoid(x); }, [](float x) { return hyperbolic_tangent(x); });
}

}  // namespace
}  // namespace kernelserve
