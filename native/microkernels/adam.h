// Adam, in one pass over the gradient, the moments and the parameter. Part of microkernels.cpp.
#pragma once

#include "microkernels/adam_step.h"
#include "microkernels/elementwise.h"

namespace kernelserve {
namespace {

void adam_floats(const AdamStep step, const float* grad, float* first, float* second, float* param,
                 Index count) {
  each(count, [=](Index i) {
    const float m = first[i] = step.beta1 * first[i] + step.first_weight * grad[i];
    const float v = second[i] = step.beta2 * second[i] + step.second_weight * grad[i] * grad[i];
    const float root = __builtin_sqrtf(v) * step.root_scale + step.epsilon;
    // An infinite parameter would give NaN.
    const float decaying = __builtin_fabsf(param[i]) < __builtin_inff() ? param[i] : 0;
    param[i] -= step.decay * decaying + step.size * (m / root);
  });
}

void adam(const AdamStep& step, Source grad, float* first, float* second, Target param,
          Index count) {
  in_pieces(count, [&](Index at, Index size, auto& scratch) {
    float* values = floats_for(param + at, scratch[0]);
    if (values == scratch[0]) convert(param + at, floats(values), size);
    adam_floats(step, as_floats(grad + at, size, scratch[1]), first + at, second + at, values,
                size);
    store_floats(values, param + at, size);
  });
}

}  // namespace
}  // namespace kernelserve
