// What each function of functions.h does to int64s. Every input has a defined result, and one that
// does not fit saturates unless the name says otherwise. Part of microkernels.cpp.
#pragma once

#include "core/dtype.h"

namespace kernelserve {
namespace {
namespace integer {

using Bits = std::uint64_t;

inline Int64 limit(bool negative) { return negative ? INT64_MIN : INT64_MAX; }
inline Bits size_of(Int64 x) { return x < 0 ? -Bits(x) : Bits(x); }

inline Int64 identity(Int64 x) { return x; }
inline Int64 relu(Int64 x) { return x < 0 ? 0 : x; }
inline Int64 round(Int64 x) { return x; }
inline Int64 floor(Int64 x) { return x; }
inline Int64 ceil(Int64 x) { return x; }
inline Int64 abs(Int64 x) { return size_of(x) - (size_of(x) >> 63); }
inline Int64 sign(Int64 x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }

inline Int64 wrap_int8(Int64 x) { return static_cast<std::int8_t>(x); }
inline Int64 wrap_uint8(Int64 x) { return static_cast<std::uint8_t>(x); }
inline Int64 wrap_int32(Int64 x) { return static_cast<std::int32_t>(x); }

inline Int64 wrapping_add(Int64 x, Int64 y) { return Bits(x) + Bits(y); }
inline Int64 wrapping_subtract(Int64 x, Int64 y) { return Bits(x) - Bits(y); }
inline Int64 wrapping_multiply(Int64 x, Int64 y) { return Bits(x) * Bits(y); }

// The compiler's own overflow checks do not vectorise. These read the signs instead.
inline Int64 add(Int64 x, Int64 y) {
  const Int64 sum = wrapping_add(x, y);
  return ((x ^ sum) & (y ^ sum)) < 0 ? limit(x < 0) : sum;
}

inline Int64 subtract(Int64 x, Int64 y) {
  const Int64 difference = wrapping_subtract(x, y);
  return ((x ^ y) & (x ^ difference)) < 0 ? limit(x < 0) : difference;
}

inline Int64 multiply(Int64 x, Int64 y) {
  Int64 product;
#ifdef __AVX512DQ__  // the first to multiply vectors of these; wrapping moves a product by 2^64
  product = wrapping_multiply(x, y);
  const bool overflows = __builtin_fabs(double(x) * double(y) - double(product)) > 0x1p62;
#else
  const bool overflows = __builtin_mul_overflow(x, y, &product);
#endif
  return overflows ? limit((x ^ y) < 0) : product;
}

// As a real quotient would be stored: to nearest even, with x / 0 saturated and 0 / 0 zero.
inline Int64 divide(Int64 x, Int64 y) {
  if (y == 0) return x == 0 ? 0 : limit(x < 0);
  const Bits divisor = size_of(y), whole = size_of(x) / divisor, rest = size_of(x) % divisor;
  const Bits nearest = whole + (2 * rest + (whole & 1) > divisor);
  return (x ^ y) < 0 ? -nearest : nearest - (nearest >> 63);
}

// These three follow NumPy: dividing by zero gives zero, and INT64_MIN / -1 wraps.
inline Int64 truncating_divide(Int64 x, Int64 y) {
  return y == 0 ? 0 : y == -1 ? wrapping_subtract(0, x) : x / y;
}
inline Int64 fmod(Int64 x, Int64 y) { return y == 0 || y == -1 ? 0 : x % y; }
inline Int64 mod(Int64 x, Int64 y) {
  const Int64 rest = fmod(x, y);
  return rest != 0 && (rest ^ y) < 0 ? rest + y : rest;
}

// A negative power is 1 / x^-y, truncated; that of zero saturates.
inline Int64 pow(Int64 x, Int64 y) {
  if (y < 0 && size_of(x) != 1) return x == 0 ? INT64_MAX : 0;
  Int64 power = 1;
  for (Bits bits = size_of(y); bits != 0; bits >>= 1, x = multiply(x, x)) {
    if (bits & 1) power = multiply(power, x);
  }
  return power;
}

inline Int64 maximum(Int64 x, Int64 y) { return x > y ? x : y; }
inline Int64 minimum(Int64 x, Int64 y) { return x < y ? x : y; }

inline Int64 equal(Int64 x, Int64 y) { return x == y; }
inline Int64 less(Int64 x, Int64 y) { return x < y; }
inline Int64 less_equal(Int64 x, Int64 y) { return x <= y; }
inline Int64 greater(Int64 x, Int64 y) { return x > y; }
inline Int64 is_nan(Int64) { return 0; }
inline Int64 is_inf(Int64) { return 0; }

inline Int64 keep(Int64 x, Int64 y) { return y != 0 ? x : 0; }
inline Int64 where(Int64 condition, Int64 x, Int64 y) { return condition != 0 ? x : y; }

}  // namespace integer
}  // namespace
}  // namespace kernelserve
