// Applies the functions of functions.h to runs of floats, doubles or int64s. Part of
// microkernels.cpp.
#pragma once

#include <type_traits>

#include "microkernels/doubles.h"
#include "microkernels/elementwise.h"
#include "microkernels/integer.h"
#include "microkernels/real.h"

namespace kernelserve {
namespace {

// Compiles a loop for each way in which the operands can be single values or runs. A reader gives
// its operand's element `i` of the run that starts at `at`.
template <int kUnread, class T, class F, class... Reader>
KERNELSERVE_INLINE void map_runs(const F& f, const Run<T>* operand, T* out, Index count, Index run,
                                 const Reader&... readers) {
  if constexpr (kUnread == 0) {
    for (Index at = 0; at < count; at += run) {
      each(run, [=](Index i) { out[at + i] = f(readers(at, i)...); });
    }
  } else if (operand->period == 1) {
    map_runs<kUnread - 1>(f, operand + 1, out, count, run, readers...,
                          [value = *operand->data](Index, Index) { return value; });
  } else {
    const Index moves = operand->period == count ? -1 : 0;
    map_runs<kUnread - 1>(
        f, operand + 1, out, count, moves ? run : operand->period, readers...,
        [=, data = operand->data](Index at, Index i) { return data[(at & moves) + i]; });
  }
}

template <int kOperands, auto kFunction, class T>
[[gnu::flatten, gnu::noinline]] void map(const Run<T>* operands, T* out, Index count) {
  if constexpr (std::is_invocable_v<decltype(kFunction), const Run<T>*, T*, Index>) {
    kFunction(operands, out, count);
  } else if constexpr (kOperands == 1) {
    each(count, [=, x = operands->data](Index i) { out[i] = kFunction(x[i]); });
  } else {
    map_runs<kOperands>([](auto... x) { return kFunction(x...); }, operands, out, count, count);
  }
}

#define KERNELSERVE_MAP(name, operand_count) \
  case Function::name:                       \
    return map<operand_count, defined::name>(operands, out, count);
#define KERNELSERVE_REFUSED(name, operand_count) case Function::name:

// Kernels check the signatures when they are built.
[[gnu::noinline]] void apply(Function function, const Floats* operands, float* out, Index count) {
  namespace defined = real;
  switch (function) {
    KERNELSERVE_REAL_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_SHARED_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_INTEGER_FUNCTIONS(KERNELSERVE_REFUSED)
    __builtin_trap();
  }
}

void apply(Function function, const Run<double>* operands, double* out, Index count) {
  namespace defined = doubles;
  switch (function) {
    KERNELSERVE_REAL_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_SHARED_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_INTEGER_FUNCTIONS(KERNELSERVE_REFUSED)
    __builtin_trap();
  }
}

void apply(Function function, const Run<Int64>* operands, Int64* out, Index count) {
  namespace defined = integer;
  switch (function) {
    KERNELSERVE_INTEGER_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_SHARED_FUNCTIONS(KERNELSERVE_MAP)
    KERNELSERVE_REAL_FUNCTIONS(KERNELSERVE_REFUSED)
    __builtin_trap();
  }
}

#undef KERNELSERVE_MAP
#undef KERNELSERVE_REFUSED

[[gnu::noinline]] void unary(Function function, const float* x, float* out, Index count) {
  const Floats operands[kMostOperands] = {{x, count}};
  apply(function, operands, out, count);
}

void binary(Function function, Floats a, Floats b, float* out, Index count) {
  const Floats operands[kMostOperands] = {a, b};
  apply(function, operands, out, count);
}

}  // namespace
}  // namespace kernelserve
