// The softmax cross-entropy against class ids, a row at a time.
#pragma once

#include <optional>

#include "core/kernel.h"

namespace kernelserve {

// A row whose label is `ignored` gives zeros, and is not read.
// logits, labels -> float32 losses
KernelPtr make_cross_entropy(Index classes, DType logits, std::optional<Index> ignored);
// logits, labels, float32 grad_out -> grad_logits
KernelPtr make_cross_entropy_grad(Index classes, DType logits, DType out,
                                  std::optional<Index> ignored);

}  // namespace kernelserve
