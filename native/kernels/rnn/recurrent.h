// The recurrent layers, each over a ragged batch.
#pragma once

#include "kernels/kernels.h"
#include "microkernels/gates_table.h"

namespace kernelserve {

enum class SequenceLayout { packed, time_major, batch_major };

struct RecurrentShape {
  SequenceLayout layout;
  std::optional<Index> steps;  // unset for a packed x whose rows change from call to call
  Index sequences, inputs, units;
  std::vector<Index> gate_blocks;  // which block of columns holds i, f, c and o, or r, z and n
  bool reverse;
  DType x, weight_x, weight_h;
  DType precision;  // to which the forward GEMMs round float factors
};

// Each of these kernels starts with the inputs x, weight_x, weight_h, lengths? and h0?. From h0 on,
// all inputs are float32.
namespace recurrent {
enum Input { kX, kWeightX, kWeightH, kLengths, kH0, kOwnInputs };
}

// ..., bias?, c0?, peepholes?, x_scale?, x_zero_point?, weight_scale?
// -> hidden?, h_n?, cell?, c_n?, tape?
// The tape has a float32 row for each of x's, and its padding is not written.
KernelPtr make_lstm(const RecurrentShape& shape, LstmActivations activations, DType hidden,
                    DType cell);

// ..., c0?, peepholes?, tape, and the gradients of hidden?, h_n?, cell?, c_n?
// -> the float32 gradients of x?, weight_x?, weight_h?, bias?, peepholes?, h0?, c0?
KernelPtr make_lstm_grad(const RecurrentShape& shape, LstmActivations activations);

// ..., bias?, bias_h? -> hidden?, h_n?
// If `linear_before_reset`, n takes r * (h * weight_h), and else (r * h) * weight_h.
KernelPtr make_gru(const RecurrentShape& shape, GruActivations activations,
                   bool linear_before_reset, DType hidden);

}  // namespace kernelserve
