// What each function of functions.h does to float64s, on the C library. Part of microkernels.cpp.
#pragma once

namespace kernelserve {
namespace {
namespace doubles {

inline double identity(double x) { return x; }
inline double relu(double x) { return x < 0 ? 0 : x; }
inline double exp(double x) { return __builtin_exp(x); }
inline double log(double x) { return __builtin_log(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline double erf(double x) { return __builtin_erf(x); }
inline double sin(double x) { return __builtin_sin(x); }
inline double cos(double x) { return __builtin_cos(x); }
inline double tanh(double x) { return __builtin_tanh(x); }
inline double round(double x) { return __builtin_rint(x); }  // to nearest even
inline double floor(double x) { return __builtin_floor(x); }
inline double ceil(double x) { return __builtin_ceil(x); }
inline double abs(double x) { return __builtin_fabs(x); }
inline double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
inline double sigmoid_slope(double x) {
  const double small = exp(-abs(x));
  return small / ((1 + small) * (1 + small));
}
inline double softplus(double x) { return relu(x) + __builtin_log1p(exp(-abs(x))); }
inline double tanh_slope(double x) { return 4 * sigmoid_slope(2 * x); }
inline double swish(double x) { return x * sigmoid(x); }
inline double swish_slope(double x) { return sigmoid(x) + x * sigmoid_slope(x); }

constexpr double kRootHalf = 0.70710678118654752, kNormalPeak = 0.39894228040143268;
inline double normal_cdf(double x) { return __builtin_erfc(-x * kRootHalf) / 2; }
inline double gelu(double x) { return x * normal_cdf(x); }
inline double gelu_slope(double x) { return normal_cdf(x) + x * kNormalPeak * exp(-x * x / 2); }

// gelu_tanh(x) = x sigmoid(a x + b x^3)
constexpr double kLinear = 4 * kNormalPeak, kCubic = kLinear * 0.044715;
inline double gelu_tanh(double x) { return x * sigmoid(x * (kLinear + kCubic * x * x)); }
inline double gelu_tanh_slope(double x) {
  if (abs(x) > 100) return x > 0;  // flat out here, where x^3 could overflow
  const double u = x * (kLinear + kCubic * x * x);
  return sigmoid(u) + x * sigmoid_slope(u) * (kLinear + 3 * kCubic * x * x);
}

inline double add(double x, double y) { return x + y; }
inline double subtract(double x, double y) { return x - y; }
inline double multiply(double x, double y) { return x * y; }
inline double divide(double x, double y) { return x / y; }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
inline double maximum(double x, double y) { return (x > y) | (x != x) ? x : y; }
inline double minimum(double x, double y) { return (x < y) | (x != x) ? x : y; }
inline double truncating_divide(double x, double y) { return __builtin_trunc(x / y); }
inline double fmod(double x, double y) { return __builtin_fmod(x, y); }
inline double mod(double x, double y) {
  const double rest = fmod(x, y);
  return rest == 0 ? __builtin_copysign(0, y) : (rest < 0) == (y < 0) ? rest : rest + y;
}

inline double equal(double x, double y) { return x == y; }
inline double less(double x, double y) { return x < y; }
inline double less_equal(double x, double y) { return x <= y; }
inline double greater(double x, double y) { return x > y; }
inline double is_nan(double x) { return x != x; }
inline double is_inf(double x) { return abs(x) == __builtin_inf(); }

inline double keep(double x, double y) { return y != 0 ? x : 0; }
inline double where(double condition, double x, double y) { return condition != 0 ? x : y; }

}  // namespace doubles
}  // namespace
}  // namespace kernelserve
