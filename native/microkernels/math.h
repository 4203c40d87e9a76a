// Functions of one float, free of branches and library calls so that loops over them vectorise.
// They pass NaN on, unless they say otherwise. Part of microkernels.cpp.
#pragma once

#include "core/dtype.h"

namespace kernelserve {
namespace {

constexpr float kInfinity = __builtin_inff();

KERNELSERVE_INLINE std::uint32_t bits_of(float x) { return __builtin_bit_cast(std::uint32_t, x); }
KERNELSERVE_INLINE float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
KERNELSERVE_INLINE float magnitude(float x) { return __builtin_fabsf(x); }

KERNELSERVE_INLINE float clamp(float x, float low, float high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

// Adding this pushes the fraction of a number below 2^22 out of the float, rounding to even.
constexpr float kRounder = 12582912.0f;

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
KERNELSERVE_INLINE float polynomial([[maybe_unused]] float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + x * polynomial(x, rest...);
  }
}

// ln 2 in two parts; the first has so few bits that its multiples are exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
constexpr float kLog2E = 1.44269504f;

// e^x = 2^n e^r with |r| <= ln(2) / 2. At both ends of the range 2^n is not a normal float though
// the result is, so it is applied in two halves. Their exponents' bias rides on the rounder.
KERNELSERVE_INLINE float exponential(float x) {
  constexpr float kBias = 127;
  x = clamp(x, -105.0f, 89.0f);
  const float whole = x * kLog2E + (kRounder + 2 * kBias), n = whole - (kRounder + 2 * kBias);
  const float r = x - n * kLn2High - n * kLn2Low;
  const std::uint32_t half = bits_of(x * (kLog2E / 2) + (kRounder + kBias)) << 23;
  return polynomial(r, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720) *
         float_of(half) * float_of((bits_of(whole) << 23) - half);
}

// log((2 + t) / (2 - t)) for |t| <= 2/3.
KERNELSERVE_INLINE float log_ratio(float t) {
  return t * polynomial(t * t, 1.0f, 1.0f / 12, 1.0f / 80, 1.0f / 448, 1.0f / 2304, 1.0f / 11264,
                        1.0f / 53248);
}

KERNELSERVE_INLINE float logarithm(float x) {
  constexpr std::uint32_t kRootHalf = 0x3f3504f3;
  const std::uint32_t offset = bits_of(x) - kRootHalf;
  const auto n = static_cast<float>(static_cast<std::int32_t>(offset) >> 23);
  const float m = float_of((offset & 0x7fffff) + kRootHalf);
  const float finite = n * kLn2High + (n * kLn2Low + log_ratio((m - 1) / (0.5f * m + 0.5f)));
  const float positive = x < kInfinity ? finite : x;
  return x < 0 ? __builtin_nanf("") : x == 0 ? -kInfinity : positive;
}

KERNELSERVE_INLINE float softplus(float x) {
  const float small = exponential(-magnitude(x));
  return (x < 0 ? 0 : x) + log_ratio(small / (1 + 0.5f * small));
}

// It needs neither end of exponential()'s range, so 2^n may become 0 or infinity there. The
// polynomial is a minimax fit to e^r, within 1e-7 of it.
KERNELSERVE_INLINE float sigmoid(float x) {
  x = clamp(x, -89.0f, 88.0f);
  const float shifted = (kRounder + 127) - x * kLog2E, n = shifted - (kRounder + 127);
  const float r = -x - n * kLn2High - n * kLn2Low;
  return 1 / (1 + float_of(bits_of(shifted) << 23) * polynomial(r, 1.0f, 0.999999702f, 0.499991447f,
                                                                0.166676402f, 0.0418984145f,
                                                                0.00829023868f));
}

KERNELSERVE_INLINE float sigmoid_slope(float x) {
  const float small = exponential(-magnitude(x));
  return small / ((1 + small) * (1 + small));
}

// m / (m + 2), where m = e^2x - 1 = 2^n (e^2r - 1) + 2^n - 1, which does not cancel near zero. The
// polynomial is a minimax fit to (e^2r - 1) / r. From 10 on, the result rounds to 1.
KERNELSERVE_INLINE float hyperbolic_tangent(float x) {
  const float size = 10 < magnitude(x) ? 10 : magnitude(x);
  const float shifted = size * (2 * kLog2E) + (kRounder + 127), n = shifted - (kRounder + 127);
  const float r = size - n * 0.346573590f, power = float_of(bits_of(shifted) << 23);
  const float m =
      power * r *
          polynomial(r, 2.0f, 1.99999988f, 1.33332348f, 0.66667521f, 0.26773116f, 0.0888480991f) +
      (power - 1);
  return __builtin_copysignf(m / (m + 2), x);
}

// 2^t, for t from -127, which gives 0, to 127. The polynomial is a minimax fit, within 1e-7.
KERNELSERVE_INLINE float power_of_two(float t) {
  const float shifted = t + (kRounder + 127), fraction = t - (shifted - (kRounder + 127));
  return float_of(bits_of(shifted) << 23) * polynomial(fraction, 1.0f, 0.693147004f, 0.240222424f,
                                                       0.0555073358f, 0.00967151765f,
                                                       0.00132647424f);
}

// log2 of the normal distribution's tail beyond |x|, down to -127. It is a minimax fit, weighted to
// be closer everywhere than normal_below(). NaN counts as infinity.
KERNELSERVE_INLINE float log2_normal_tail(float x) {
  const std::uint32_t bits = bits_of(magnitude(x)), farthest = bits_of(13.0f);
  const float distance = float_of(bits < farthest ? bits : farthest);
  return polynomial(distance, -1.0f, -1.15110981f, -0.459160388f, -0.0526553579f, 0.00730073452f,
                    -3.13855155e-4f, -1.20575671e-4f, 2.95297195e-5f, -3.0725505e-6f,
                    1.57185056e-7f, -3.199776e-9f);
}

// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun (error under 7.5e-8).
// GELU's slope needs both, and they share an exponential.
KERNELSERVE_INLINE float normal_density(float x) {
  return 0.39894228f * exponential(-0.5f * x * x);
}

KERNELSERVE_INLINE float normal_below(float x) {
  const float t = 1 / (1 + 0.2316419f * magnitude(x));
  const float tail =
      normal_density(x) * t *
      polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  return x < 0 ? tail : 1 - tail;
}

// gelu_tanh(x) = x sigmoid(a x + b x^3)
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = kGeluLinear * 0.044715f;

KERNELSERVE_INLINE float gelu_argument(float x) { return x * (kGeluLinear + kGeluCubic * x * x); }

KERNELSERVE_INLINE float gelu_tanh_slope(float x) {
  x = clamp(x, -100.0f, 100.0f);  // flat out here, where x^3 could overflow
  const float u = gelu_argument(x);
  return sigmoid(u) + x * sigmoid_slope(u) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

}  // namespace
}  // namespace kernelserve
