// Chooses the back end of every float32, bfloat16 and 8-bit GEMM. Each has its file in backends/.
//
// oneDNN is the default. One of ours stands in only where `python -m benchmarks backends` shows it
// at least 5% ahead. oneDNN has no float64 or int64, which go to wide.cpp.
#pragma once

#include "kernels/gemm/backends/block_microkernel.h"
#include "kernels/gemm/backends/dot_microkernel.h"
#include "kernels/gemm/backends/float_microkernel.h"
#include "kernels/gemm/backends/onednn_primitives.h"

namespace kernelserve {

enum class GemmBackend {
  onednn_primitives,
  onednn_blas,
  float_microkernel,
  dot_microkernel,
  block_microkernel,
  tiny
};

// x[M, k] times y[k, n].
struct GemmProblem {
  DType x, y, precision;
  Index k, n;
  Index width = 0;              // of a panel, if it must line up with another GEMM's
  bool meets_few_rows = false;  // at a time, as in a step of a recurrent layer

  // Only a matmul gives these. They decide whether y is packed, but never how.
  std::optional<Index> m = std::nullopt;
  Index batches = 1;
  bool may_keep_pack = true;  // y is one matrix, and may be resident
  std::optional<BlockQuantization> blocks = std::nullopt;
};

// How y is cut into panels, and what multiplies rows by one of them.
struct PanelGemm {
  GemmBackend backend;
  PanelShape panel;  // its k counts the zeros that pad a row
  Index count;
  std::optional<OneDnnGemm> onednn = std::nullopt;
  // Beside oneDNN's primitives, it takes up to 16 rows, and those past a multiple of 16.
  std::optional<FloatGemm> microkernel = std::nullopt;
  DotGemm dot = nullptr;
  // Whether `dot` multiplies integers in 16 bits. A staged row is then its bytes followed by the
  // same as uint16s, since a panel whose weights are small enough takes the 8-bit microkernel
  // instead.
  bool widens = false;
  std::optional<BlockedGemm> blocks = std::nullopt;
};

// With both, `packed` runs only when y is resident and its pack is kept.
struct GemmChoice {
  std::optional<GemmBackend> unpacked;
  std::optional<PanelGemm> packed;
};

GemmChoice select_gemm(const GemmProblem& problem);

// Whether our float32 microkernel is chosen for any number of rows, as it is with AVX-512.
bool microkernel_takes_all_rows();

}  // namespace kernelserve
