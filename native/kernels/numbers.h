// For kernels that compute in float, double or Int64: how elements get into and out of that type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "microkernels/microkernels.h"

namespace kernelserve {

using Int128 = __int128;

inline Int64 saturated(Int128 x) {
  return static_cast<Int64>(std::clamp<Int128>(x, INT64_MIN, INT64_MAX));
}

template <class T>
constexpr bool kIsExact = std::is_same_v<T, Int64>;
template <class T>
constexpr DType kDType = kIsExact<T>                 ? DType::int64
                         : std::is_same_v<T, double> ? DType::float64
                                                     : DType::float32;

// Calls body with a zero of the type that holds `arithmetic`: float32, float64 or int64.
template <class Body>
auto with_number(DType arithmetic, const Body& body) {
  if (arithmetic == DType::int64) return body(Int64{});
  return arithmetic == DType::float64 ? body(double{}) : body(float{});
}

template <class T>
const NumberMicrokernels<T>& microkernels_for() {
  if constexpr (kIsExact<T>) {
    return microkernels().integers;
  } else if constexpr (std::is_same_v<T, double>) {
    return microkernels().doubles;
  } else {
    return microkernels().reals;
  }
}

// The elements as T: where they are if they are T already, and else widened into `scratch`.
template <class T>
const T* read_as(Source source, Index count, T* scratch) {
  if (source.dtype == kDType<T>) return static_cast<const T*>(source.data);
  microkernels_for<T>().convert(source, {kDType<T>, scratch}, count);
  return scratch;
}

// Where to compute numbers that are bound for `target`; pass them to store() afterwards.
template <class T>
T* place_for(Target target, T* scratch) {
  return target.dtype == kDType<T> ? static_cast<T*>(target.data) : scratch;
}

template <class T>
void store(const T* values, Target target, Index count) {
  if (values != target.data) microkernels_for<T>().convert({kDType<T>, values}, target, count);
}

}  // namespace kernelserve
