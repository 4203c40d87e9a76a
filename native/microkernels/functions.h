// The functions that formulas are made of, each with its number of operands.
//
// The enum, the names and the microkernels' tables are all made from these lists. A function must
// be defined in real.h and doubles.h, in integer.h, or in all three, as its list says, or the
// microkernels do not compile.
#pragma once

#include "core/dtype.h"

// clang-format off
#define KERNELSERVE_REAL_FUNCTIONS(F) \
  F(gelu, 1) F(gelu_tanh, 1) F(tanh, 1) F(sigmoid, 1) F(swish, 1) F(softplus, 1) \
  F(gelu_slope, 1) F(gelu_tanh_slope, 1) F(tanh_slope, 1) F(sigmoid_slope, 1) F(swish_slope, 1) \
  F(exp, 1) F(log, 1) F(sqrt, 1) F(erf, 1) F(sin, 1) F(cos, 1)

#define KERNELSERVE_SHARED_FUNCTIONS(F) \
  F(identity, 1) F(relu, 1) F(round, 1) F(floor, 1) F(ceil, 1) F(abs, 1) F(sign, 1) \
  F(add, 2) F(subtract, 2) F(multiply, 2) F(divide, 2) F(maximum, 2) F(minimum, 2) \
  F(truncating_divide, 2) F(fmod, 2) F(mod, 2) F(pow, 2) \
  F(equal, 2) F(less, 2) F(less_equal, 2) F(greater, 2) F(is_nan, 1) F(is_inf, 1) \
  F(keep, 2) F(where, 3)

#define KERNELSERVE_INTEGER_FUNCTIONS(F) \
  F(wrapping_add, 2) F(wrapping_subtract, 2) F(wrapping_multiply, 2) \
  F(wrap_int8, 1) F(wrap_uint8, 1) F(wrap_int32, 1)

#define KERNELSERVE_FUNCTIONS(F) \
  KERNELSERVE_REAL_FUNCTIONS(F) KERNELSERVE_SHARED_FUNCTIONS(F) KERNELSERVE_INTEGER_FUNCTIONS(F)
// clang-format on

namespace kernelserve {

#define KERNELSERVE_ENUMERATOR(name, operands) name,
enum class Function { KERNELSERVE_FUNCTIONS(KERNELSERVE_ENUMERATOR) };
#undef KERNELSERVE_ENUMERATOR

constexpr int kMostOperands = 3;

struct Signature {
  const char* name;
  int operands;
  bool takes_reals, takes_integers;
};

#define KERNELSERVE_REAL(name, operands) {#name, operands, true, false},
#define KERNELSERVE_SHARED(name, operands) {#name, operands, true, true},
#define KERNELSERVE_INTEGER(name, operands) {#name, operands, false, true},
// clang-format off
constexpr Signature kSignatures[] = {
    KERNELSERVE_REAL_FUNCTIONS(KERNELSERVE_REAL)
    KERNELSERVE_SHARED_FUNCTIONS(KERNELSERVE_SHARED)
    KERNELSERVE_INTEGER_FUNCTIONS(KERNELSERVE_INTEGER)};
// clang-format on
#undef KERNELSERVE_REAL
#undef KERNELSERVE_SHARED
#undef KERNELSERVE_INTEGER

KERNELSERVE_INLINE Signature signature_of(Function function) {
  return kSignatures[static_cast<int>(function)];
}

}  // namespace kernelserve
