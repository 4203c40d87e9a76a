// What each function of functions.h does to floats. Part of microkernels.cpp.
#pragma once

#include "microkernels/elementwise.h"
#include "microkernels/library.h"
#include "microkernels/math.h"

namespace kernelserve {
namespace {
namespace real {

using kernelserve::gelu_tanh_slope;
using kernelserve::sigmoid;
using kernelserve::sigmoid_slope;
using kernelserve::softplus;
using library::KERNELSERVE_TARGET::cos;
using library::KERNELSERVE_TARGET::erf;
using library::KERNELSERVE_TARGET::pow;
using library::KERNELSERVE_TARGET::sin;

// In one loop, each vector's chain of dependent steps is too long for the processor to overlap it
// with the next ones. Two loops take a third less time.
inline void gelu(const Floats* operands, float* out, Index count) {
  in_pieces(count, [=](Index begin, Index size, auto& scratch) {
    const float* x = operands->data + begin;
    float* exponents = scratch[0];
    each(size, [=](Index i) { exponents[i] = log2_normal_tail(x[i]); });
    each(size, [=](Index i) {
      const float tail = power_of_two(exponents[i]);
      out[begin + i] = x[i] * (x[i] < 0 ? tail : 1 - tail);
    });
  });
}

inline float identity(float x) { return x; }
inline float relu(float x) { return x < 0 ? 0 : x; }
inline float gelu_tanh(float x) { return x * sigmoid(gelu_argument(x)); }
inline float tanh(float x) { return hyperbolic_tangent(x); }
inline float swish(float x) { return x * sigmoid(x); }
inline float gelu_slope(float x) { return normal_below(x) + x * normal_density(x); }
inline float tanh_slope(float x) { return 4 * sigmoid_slope(2 * x); }
inline float swish_slope(float x) { return sigmoid(x) + x * sigmoid_slope(x); }
inline float exp(float x) { return exponential(x); }
inline float log(float x) { return logarithm(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float round(float x) { return __builtin_rintf(x); }  // to nearest even
inline float floor(float x) { return __builtin_floorf(x); }
inline float ceil(float x) { return __builtin_ceilf(x); }
inline float abs(float x) { return magnitude(x); }
inline float sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

inline float add(float x, float y) { return x + y; }
inline float subtract(float x, float y) { return x - y; }
inline float multiply(float x, float y) { return x * y; }
inline float divide(float x, float y) { return x / y; }
inline float maximum(float x, float y) { return (x > y) | (x != x) ? x : y; }
inline float minimum(float x, float y) { return (x < y) | (x != x) ? x : y; }
inline float truncating_divide(float x, float y) { return __builtin_truncf(x / y); }
// The remainder with the sign of x, as in C, and with that of y, as in Python.
inline float fmod(float x, float y) { return __builtin_fmodf(x, y); }
inline float mod(float x, float y) {
  const float rest = fmod(x, y);
  return rest == 0 ? __builtin_copysignf(0, y) : (rest < 0) == (y < 0) ? rest : rest + y;
}

inline float equal(float x, float y) { return x == y ? 1.0f : 0.0f; }
inline float less(float x, float y) { return x < y ? 1.0f : 0.0f; }
inline float less_equal(float x, float y) { return x <= y ? 1.0f : 0.0f; }
inline float greater(float x, float y) { return x > y ? 1.0f : 0.0f; }
inline float is_nan(float x) { return x != x ? 1.0f : 0.0f; }
inline float is_inf(float x) { return equal(magnitude(x), kInfinity); }

// Zero where y is, even if x is NaN.
inline float keep(float x, float y) { return y != 0 ? x : 0.0f; }
inline float where(float condition, float x, float y) { return condition != 0 ? x : y; }

}  // namespace real
}  // namespace
}  // namespace kernelserve
