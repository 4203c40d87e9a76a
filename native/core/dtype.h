// Element types, and pointers that know theirs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kernelserve {

using Index = std::int64_t;
using Int64 = std::int64_t;  // as an element

enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  int8,
  uint8,
  int32,
  int64,
  boolean
};

// The helpers are forced inline because microkernels.cpp is compiled for several instruction sets,
// and the linker must not pick an AVX-512 copy for everyone.
#define KERNELSERVE_INLINE [[gnu::always_inline]] inline

KERNELSERVE_INLINE Index item_size(DType dtype) {
  constexpr Index sizes[] = {4, 2, 2, 8, 1, 1, 4, 8, 1};
  return sizes[static_cast<int>(dtype)];
}

KERNELSERVE_INLINE bool is_float(DType dtype) { return dtype <= DType::float64; }

KERNELSERVE_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
KERNELSERVE_INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Elements to read.
struct Source {
  DType dtype;
  const void* data;

  KERNELSERVE_INLINE Source operator+(Index count) const {
    return {dtype, static_cast<const char*>(data) + count * item_size(dtype)};
  }
};

// Elements to write.
struct Target {
  DType dtype;
  void* data;

  KERNELSERVE_INLINE Target operator+(Index count) const {
    return {dtype, static_cast<char*>(data) + count * item_size(dtype)};
  }
  KERNELSERVE_INLINE operator Source() const { return {dtype, data}; }
};

KERNELSERVE_INLINE Source floats(const float* data) { return {DType::float32, data}; }
KERNELSERVE_INLINE Target floats(float* data) { return {DType::float32, data}; }

}  // namespace kernelserve
