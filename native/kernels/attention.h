// Scaled dot-product attention.
#pragma once

#include "kernels/kernels.h"
#include "loops/attention_task.h"

namespace kernelserve {

// Where a tensor keeps the matrix of each head. Strides count elements, and are 0 for a broadcast.
struct HeadLayout {
  DType dtype;
  Shape head_strides;
  Index row_stride;
};

struct AttentionShape {
  Shape heads;  // every dimension that numbers them, the batch's included
  Index queries, keys, key_size, value_size;
  HeadLayout query, key, value, out;
  std::optional<HeadLayout> mask;
  bool mask_has_columns;  // or else it is broadcast along the keys
};

// query, key, value, mask? -> out
KernelPtr make_attention(const AttentionShape& shape, AttentionOptions options);

// Each head has a matrix of its own in a gradient, even if it shares the operand with others.
struct AttentionGradLayouts {
  HeadLayout query, key, value;
};
// query, key, value, mask?, grad_out -> grad_query?, grad_key?, grad_value?, and the masked scores'
// [heads, queries, keys]?      All but the mask are float32.
KernelPtr make_attention_grad(const AttentionShape& shape, const AttentionGradLayouts& grads,
                              AttentionOptions options);

}  // namespace kernelserve
