// The factors of one step of Adam.
#pragma once

namespace kernelserve {

struct AdamStep {
  // The weights are 1 - beta, which a float beta near 1 would not give exactly enough.
  float beta1, first_weight, beta2, second_weight;
  float size, root_scale;  // with the corrections for the moments' start at zero
  float epsilon;
  float decay;  // the share of a parameter that is taken off, for the same reason as the weights
};

}  // namespace kernelserve
