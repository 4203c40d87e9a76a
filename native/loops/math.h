// Functions of one float, free of branches and library calls so that loops over them vectorise.
// All of them pass NaN on. Part of loops.cpp.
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

// e^x = 2^n e^r with |r| <= ln(2) / 2. At both ends of the range 2^n is not a normal float though
// the result is, so it is applied in two halves. Their exponents' bias rides on the rounder.
KERNELSERVE_INLINE float exponential(float x) {
  constexpr float kLog2E = 1.44269504f, kBias = 127;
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

KERNELSERVE_INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

KERNELSERVE_INLINE float sigmoid_slope(float x) {
  const float small = exponential(-magnitude(x));
  return small / ((1 + small) * (1 + small));
}

// Near zero the exponential form cancels, so the Taylor series takes over.
KERNELSERVE_INLINE float hyperbolic_tangent(float x) {
  const float near = x * polynomial(x * x, 1.0f, -1.0f / 3, 2.0f / 15, -17.0f / 315, 62.0f / 2835);
  const float far = 1 - 2 / (exponential(2 * magnitude(x)) + 1);
  return magnitude(x) < 0.3f ? near : __builtin_copysignf(far, x);
}

// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun (error under 7.5e-8).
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
