// Kernels that do nothing but write a variable, and what all writers share.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

inline const Resident* variable_in(const Buffer& buffer) {
  if (!buffer.resident || !buffer.resident->is_variable()) throw std::logic_error("not a variable");
  return buffer.resident;
}

// A plan reads variables as they were at its start, whatever it has committed by then.
inline Buffer unaffected_by_commits(const Buffer& buffer) {
  const bool is_variable = buffer.resident && buffer.resident->is_variable();
  return is_variable ? Buffer::copy_of(buffer.data, buffer.bytes) : buffer;
}

// What Adam keeps for a variable of `count` elements. Its first step clears the moments.
class AdamState {
 public:
  explicit AdamState(Index count)
      : count_(count), moments_(2 * count * sizeof(float), Block::Lifetime::lasting) {}

  Index count() const { return count_; }
  float* first() const { return moments_.data<float>(); }
  float* second() const { return first() + count_; }

  Int64 steps = 0;

 private:
  Index count_;
  Block moments_;
};

struct AdamOptions {
  double beta1, beta2, epsilon, weight_decay;
};

// learning_rate, param, grad, grad's rows? -> nothing. The variable `param` has an AdamState, and
// the rows have been checked against `height`.
KernelPtr make_adam(const AdamOptions& options, DType param, DType grad, Index height, Index width);
// variable, a value of its dtype and size -> nothing
KernelPtr make_assign(DType dtype);

}  // namespace kernelserve
