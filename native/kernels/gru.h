// One GRU layer over a ragged batch.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

struct GruShape {
  SequenceLayout layout;
  std::optional<Index> steps;  // unset for a packed x whose rows change from call to call
  Index sequences, inputs, units;
  std::array<Index, 3> gate_blocks;  // which block of columns holds r, z and n
  bool reverse;
  bool linear_before_reset;  // n takes r * (h * weight_h), or else (r * h) * weight_h
  DType x, weight_x, weight_h, hidden;
};

// x, weight_x, weight_h, bias?, bias_h?, h0?, lengths? -> hidden?, h_n?
// The optional inputs but lengths are float32.
KernelPtr make_gru(const GruShape& shape, GruActivations activations);

}  // namespace kernelserve
