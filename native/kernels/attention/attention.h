// Scaled dot-product attention.
#pragma once

#include "kernels/kernels.h"
#include "microkernels/attention_task.h"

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

// The same without a kernel, for a caller whose sizes are known only as it runs.
struct AttentionOperands {
  const char *query, *key, *value, *mask;
};
void attend(const AttentionShape& shape, AttentionOptions options,
            const AttentionOperands& operands, Target out);
Index attention_scratch_bytes(const AttentionShape& shape);

// One layer's place in a key-value cache. The cache is float32 [heads, capacity, size] for each of
// its tensors in turn, and these count the floats of one position.
struct CachePlace {
  Index heads;  // the batch's included
  Index keys_at, values_at, width;
};
// query, new keys, new values, mask?, cache, int64 past length, int64 starts? -> out
// Writes `shape.keys` positions after the past ones, and attends to them all. The cache and the
// mask have whatever size that takes. The strides of the keys, the values and the mask are those
// for one position. Each of `starts` must be the past length.
KernelPtr make_cached_attention(const AttentionShape& shape, AttentionOptions options,
                                CachePlace place);
// past [batch, heads, past, size], new [batch, heads, added, size], int64 starts [batch] ->
// [batch, heads, length, size]: each sample's past up to its start, then the new rows, then zeros.
KernelPtr make_append(Index batch, Index heads, Index past, Index added, Index length,
                      Index row_bytes);

// x [rows, size], cos, sin -> x * cos + [-second half, first half] * sin, all float32. The tables
// have these strides along the rows.
KernelPtr make_rotary(const Shape& rows, const Shape& table_strides, Index size);

// Each head has a matrix of its own in a gradient, even if it shares the operand with others.
struct AttentionGradLayouts {
  HeadLayout query, key, value;
};
// query, key, value, mask?, grad_out -> grad_query?, grad_key?, grad_value?, and the masked scores'
// [heads, queries, keys]?      All but the mask are float32.
KernelPtr make_attention_grad(const AttentionShape& shape, const AttentionGradLayouts& grads,
                              AttentionOptions options);

}  // namespace kernelserve
