// Our int8 and bfloat16 microkernels, microkernels/dot_gemm.h, for integer GEMMs and those
// under `precision`.
//
// A call of oneDNN takes longer than a few such rows do, and a model's weights come from beyond the
// L2 cache, which these prefetch from.
#pragma once

#include "core/onednn.h"
#include "microkernels/dot_gemm_table.h"

namespace kernelserve {

// For uint8 or bfloat16 rows. Null if the microkernels' instruction set has none.
inline DotGemm find_dot_gemm(DType computed) {
  const DotMicrokernels& table = *microkernels().bytes;
  if (computed == DType::bfloat16) return table.bfloat16;
  return has_vnni() ? table.vnni : table.paired;
}

// For operands that are given as integers, whose sums must be exact.
inline DotGemm find_exact_dot_gemm() {
  return has_vnni() ? microkernels().bytes->vnni : microkernels().bytes->widened;
}

inline const char* dot_gemm_name(DType computed) {
  return computed == DType::bfloat16 ? "kernelserve:bfloat16_gemm" : "kernelserve:int8_gemm";
}

// The bytes of a row of `k` elements, with the zeros that pad it to whole steps.
inline Index dot_row_bytes(DType computed, Index k) {
  return round_up(k * item_size(computed), ByteLayout::kKStep);
}

}  // namespace kernelserve
