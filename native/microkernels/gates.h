// The gates of the LSTM and the GRU. Part of microkernels.cpp.
#pragma once

#include "microkernels/gates_table.h"
#include "microkernels/rows.h"

namespace kernelserve {
namespace {

KERNELSERVE_INLINE float* row_of(const NextHidden& hidden, Index row) {
  return hidden.state.data + row * hidden.state.stride;
}

KERNELSERVE_INLINE float* row_of(const ScatteredRows& scattered, Index row) {
  return scattered.rows[row] + scattered.first_column;
}

KERNELSERVE_INLINE void copy_floats(const float* from, float* to, Index count) {
  across(count, [=](auto get, auto put) { put(to, get(from)); });
}

KERNELSERVE_INLINE void copy_row(const NextHidden& hidden, Index row) {
  if (hidden.copies.rows)
    copy_floats(row_of(hidden, row), row_of(hidden.copies, row), hidden.units);
}

// An activation is called for its value. Its slope comes from that value too.
struct Sigmoid {
  KERNELSERVE_INLINE float operator()(float x) const { return sigmoid(x); }
  KERNELSERVE_INLINE float slope(float y) const { return y * (1 - y); }
};

struct Tanh {
  KERNELSERVE_INLINE float operator()(float x) const { return hyperbolic_tangent(x); }
  KERNELSERVE_INLINE float slope(float y) const { return (1 - y) * (1 + y); }
};

// An activation chosen at run time. It computes every kind, so that one vector loop serves every
// choice.
struct AnyActivation {
  KERNELSERVE_INLINE float operator()(float x) const {
    const float curved = function == Function::sigmoid ? sigmoid(x) : hyperbolic_tangent(x);
    const float straight = x < floor ? floor : x;
    return is_curved ? curved : straight;
  }
  KERNELSERVE_INLINE float slope(float y) const {
    const float curved = (1 - y) * (function == Function::sigmoid ? y : 1 + y);
    const float straight = y <= floor ? 0 : 1;
    return is_curved ? curved : straight;
  }

  Function function;
  int is_curved = function == Function::sigmoid || function == Function::tanh;
  float floor = function == Function::relu ? 0 : -kInfinity;
};

KERNELSERVE_INLINE bool are_usual(LstmActivations activations) {
  return activations.gate == Function::sigmoid && activations.candidate == Function::tanh &&
         activations.cell == Function::tanh;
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
  for (Index row = 0; step.tape.rows && row < rows; ++row) {
    for (Index block = 0; block < kTapeBlocks; ++block) {
      copy_floats((block == kTapedCell ? cell : step.planes + block * plane) + row * units,
                  row_of(step.tape, row) + block * step.hidden.state.stride, step.hidden.units);
    }
  }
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
template <bool kPeepholes, bool kTapes>
[[gnu::flatten]] void usual_cell(const LstmCell& step) {
  const Index units = step.units, stride = step.hidden.state.stride;
  const float *bias = step.bias, *peepholes = step.peepholes;
  for (Index row = 0; row < step.rows; ++row) {
    const float* from_input = step.from_input + 4 * row * units;
    const float* from_hidden = step.from_hidden + 4 * row * units;
    float *cell = step.cell + row * units, *hidden = row_of(step.hidden, row);
    float* tape = kTapes ? row_of(step.tape, row) : nullptr;
    each(step.hidden.units, [=](Index i) {
      const auto sum = [=](Index gate) {
        const Index at = gate * units + i;
        return from_input[at] + from_hidden[at] + bias[at];
      };
      const auto peeping = [=](Index gate, Index peephole, float c) {
        return sigmoid(kPeepholes ? sum(gate) + peepholes[peephole * units + i] * c : sum(gate));
      };
      const float input = peeping(0, 0, cell[i]), forget = peeping(1, 1, cell[i]);
      const float candidate = hyperbolic_tangent(sum(2));
      const float c = forget * cell[i] + input * candidate, output = peeping(3, 2, c);
      cell[i] = c;
      hidden[i] = output * hyperbolic_tangent(c);
      if constexpr (kTapes) {
        tape[i] = input;
        tape[stride + i] = forget;
        tape[2 * stride + i] = candidate;
        tape[kTapedOutputGate * stride + i] = output;
        tape[kTapedCell * stride + i] = c;
      }
    });
    copy_row(step.hidden, row);
  }
}

void lstm_cell(const LstmCell& step, LstmActivations activations) {
  if (!are_usual(activations)) return any_cell(step, activations);
  if (step.tape.rows) {
    return step.peepholes ? usual_cell<true, true>(step) : usual_cell<false, true>(step);
  }
  return step.peepholes ? usual_cell<true, false>(step) : usual_cell<false, false>(step);
}

template <bool kPeepholes, class Gate, class Other>
[[gnu::flatten]] void cell_gradient(const LstmCellGradient& given, Gate gate, Other of_candidate,
                                    Other of_cell) {
  const Index stride = given.stride;
  const float *tape = given.tape, *previous_cell = given.previous_cell, *grad_h = given.grad_h;
  const float *grad_hidden = given.grad_hidden, *grad_cell = given.grad_cell;
  const float* peepholes = given.peepholes;
  float *grad_c = given.grad_c, *grad_peepholes = given.grad_peepholes;
  float *to_input = given.grad_sums[0], *to_forget = given.grad_sums[1];
  float *to_candidate = given.grad_sums[2], *to_output = given.grad_sums[3];
  each(given.units, [=](Index i) {
    const float input = tape[i], forget = tape[stride + i], candidate = tape[2 * stride + i];
    const float output = tape[kTapedOutputGate * stride + i], c = tape[kTapedCell * stride + i];
    const float previous = previous_cell[i], activated = of_cell(c);

    const float d_h = grad_h[i] + grad_hidden[i], d_output = d_h * activated * gate.slope(output);
    float d_c = grad_c[i] + grad_cell[i] + d_h * output * of_cell.slope(activated);
    if constexpr (kPeepholes) d_c += d_output * peepholes[2 * stride + i];
    const float d_input = d_c * candidate * gate.slope(input);
    const float d_forget = d_c * previous * gate.slope(forget);
    float d_previous = d_c * forget;
    if constexpr (kPeepholes) {
      d_previous += d_input * peepholes[i] + d_forget * peepholes[stride + i];
      grad_peepholes[i] += d_input * previous;
      grad_peepholes[stride + i] += d_forget * previous;
      grad_peepholes[2 * stride + i] += d_output * c;
    }
    to_input[i] = d_input;
    to_forget[i] = d_forget;
    to_candidate[i] = d_c * input * of_candidate.slope(candidate);
    to_output[i] = d_output;
    grad_c[i] = d_previous;
  });
}

void lstm_cell_grad(const LstmCellGradient& step, LstmActivations activations) {
  const auto run = [&](auto... each_activation) {
    step.peepholes ? cell_gradient<true>(step, each_activation...)
                   : cell_gradient<false>(step, each_activation...);
  };
  if (are_usual(activations)) return run(Sigmoid{}, Tanh{}, Tanh{});
  run(AnyActivation{activations.gate}, AnyActivation{activations.candidate},
      AnyActivation{activations.cell});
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

[[gnu::flatten]] void gru_cell(const GruCell& step, GruActivations activations) {
  if (activations.gate != Function::sigmoid || activations.candidate != Function::tanh) {
    return gru_rows(step, AnyActivation{activations.gate}, AnyActivation{activations.candidate});
  }
  gru_rows(step, Sigmoid{}, Tanh{});
}

constexpr GateMicrokernels kGateMicrokernels = {lstm_cell, lstm_cell_grad, gru_cell};

}  // namespace
}  // namespace kernelserve
