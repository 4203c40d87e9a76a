// The microkernels of the LSTM and the GRU, which microkernels().gates points to.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

// Some columns of rows that may lie anywhere. There are none if `rows` is null.
struct ScatteredRows {
  float* const* rows;
  Index first_column;
};

// Where a step of a recurrent layer writes some units of h.
struct NextHidden {
  Index units;  // of the step's units, those that are not padding
  Rows<float> state;
  ScatteredRows copies;
};

struct LstmActivations {
  Function gate, candidate, cell;
};

// The tape is what an LSTM keeps for its gradient. Each step has a row of these blocks, each as
// wide as h: the gates i, f, c and o after their activations, and then the cell.
constexpr Index kTapeBlocks = 5, kTapedOutputGate = 3, kTapedCell = 4;

// One step of some units of some sequences. A row of sums holds the gates i, f, c, o side by side.
struct LstmCell {
  Index rows, units;
  const float *from_input, *from_hidden;  // [rows, 4 * units]
  const float* bias;                      // [4 * units]
  const float* peepholes;                 // [3 * units], or null
  float* cell;                            // [rows, units], updated
  float* planes;                          // scratch for [4, rows, units]
  NextHidden hidden;
  ScatteredRows tape;
};

// One step backwards, of some units of one sequence. Where there are blocks, they are `stride`
// apart.
struct LstmCellGradient {
  Index units, stride;
  const float *tape, *previous_cell;
  const float *grad_hidden, *grad_cell;  // of this step's outputs
  const float* grad_h;                   // from the later steps
  float* grad_c;                         // likewise; replaced by that of the previous cell
  float* grad_sums[4];                   // of i, f, c and o, before their activations
  const float* peepholes;                // three blocks, or null
  float* grad_peepholes;                 // added to, if there are any
};

struct GruActivations {
  Function gate, candidate;
};

// The gates that a GEMM of h holds: r, z and n; r and z; or n, from a GEMM of r * h.
enum class GruPart { whole, gates, candidate };

// As LstmCell, for the gates r, z, n. The part `gates` leaves z in the place of the next h.
struct GruCell {
  GruPart part;
  Index rows, units;
  const float *from_input, *from_hidden;  // [rows, 3 * units], and the part's gates of a row
  const float *bias, *bias_h;             // [3 * units]
  const float* h;                         // rows as far apart as the next h's
  float* reset_h;                         // likewise; the part `gates` writes r * h here
  NextHidden hidden;
};

struct GateMicrokernels {
  void (*lstm)(const LstmCell& cell, LstmActivations activations);
  void (*lstm_grad)(const LstmCellGradient& cell, LstmActivations activations);
  void (*gru)(const GruCell& cell, GruActivations activations);
};

}  // namespace kernelserve
