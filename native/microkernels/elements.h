// How each dtype is stored, widened to a float and rounded from one. Part of microkernels.cpp.
#pragma once

#include "microkernels/math.h"

namespace kernelserve {
namespace {

template <class T>
struct Real {
  using Stored = T;
  KERNELSERVE_INLINE static float widen(T x) { return static_cast<float>(x); }
  KERNELSERVE_INLINE static T narrow(float x) { return x; }
};

using Float32 = Real<float>;

struct BFloat16 {
  using Stored = std::uint16_t;
  KERNELSERVE_INLINE static float widen(Stored x) { return float_of(std::uint32_t{x} << 16); }
  // Rounds a float's bits into their upper half.
  KERNELSERVE_INLINE static std::uint32_t nearest_even(std::uint32_t bits) {
    return bits + 0x7fff + ((bits >> 16) & 1);
  }
  KERNELSERVE_INLINE static Stored narrow(float x) {
    return static_cast<Stored>((x == x ? nearest_even(bits_of(x)) : 0x7fc00000) >> 16);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  KERNELSERVE_INLINE static float widen(Stored x) {
    const std::int32_t size = x & 0x7fff;
    const std::uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    const std::uint32_t subnormal = bits_of(static_cast<float>(size) * 0x1p-24f);
    return float_of((size < 0x400 ? subnormal : normal) | (std::uint32_t{x} & 0x8000) << 16);
  }

  KERNELSERVE_INLINE static Stored narrow(float x) {
    const float size = magnitude(x);
    const std::uint32_t bits = bits_of(size);
    const std::uint32_t normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    // The floats next to 0.5 are as far apart as the subnormal halves are.
    const std::uint32_t subnormal = bits_of(size + 0.5f) - bits_of(0.5f);
    const std::uint32_t finite = size < 0x1p-14f ? subnormal : normal;
    const std::uint32_t beyond = x == x ? 0x7c00 : 0x7e00;
    return static_cast<Stored>((size < 65520.0f ? finite : beyond) | (bits_of(x) >> 16 & 0x8000));
  }
};

template <class T, int kLowest>
struct Byte : Real<T> {
  KERNELSERVE_INLINE static T narrow(float x) {
    return static_cast<T>(bits_of(clamp(x == x ? x : 0, kLowest, kLowest + 255) + kRounder));
  }
};

template <class T, T kHighest>
struct Integer : Real<T> {
  KERNELSERVE_INLINE static T narrow(float x) {
    constexpr auto kBound = static_cast<float>(kHighest);  // rounds up, to a power of two
    const float whole = __builtin_rintf(x == x ? x : 0);
    return whole >= kBound ? kHighest : static_cast<T>(whole < -kBound ? -kBound : whole);
  }
};

struct Boolean {
  using Stored = std::uint8_t;
  KERNELSERVE_INLINE static float widen(Stored x) { return x != 0; }
  KERNELSERVE_INLINE static Stored narrow(float x) { return x != 0; }
};

template <class Body>
KERNELSERVE_INLINE void with_element(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::float32:
      return body(Float32{});
    case DType::bfloat16:
      return body(BFloat16{});
    case DType::float16:
      return body(Float16{});
    case DType::float64:
      return body(Real<double>{});
    case DType::int8:
      return body(Byte<std::int8_t, -128>{});
    case DType::uint8:
      return body(Byte<std::uint8_t, 0>{});
    case DType::int32:
      return body(Integer<std::int32_t, INT32_MAX>{});
    case DType::int64:
      return body(Integer<std::int64_t, INT64_MAX>{});
    case DType::boolean:
      return body(Boolean{});
  }
}

}  // namespace
}  // namespace kernelserve
