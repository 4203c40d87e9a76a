// Microkernels that treat each element alone. Part of microkernels.cpp.
#pragma once

#include "microkernels/elements.h"
#include "microkernels/integer.h"
#include "microkernels/microkernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace kernelserve {
namespace {

// Calls body(i) for each i in vector lanes: no call may read what another writes.
template <class Body>
KERNELSERVE_INLINE void each(Index count, const Body& body) {
#pragma GCC ivdep
  for (Index i = 0; i < count; ++i) body(i);
}

// Calls body(begin, size, scratch) on pieces small enough for a buffer on the stack.
template <class Body>
KERNELSERVE_INLINE void in_pieces(Index count, const Body& body) {
  constexpr Index kPiece = 512;
  alignas(64) float scratch[2][kPiece];
  for (Index begin = 0; begin < count; begin += kPiece) {
    body(begin, count - begin < kPiece ? count - begin : kPiece, scratch);
  }
}

[[gnu::noinline]] void convert(Source from, Target to, Index count) {
  if (from.dtype == to.dtype) {
    if (count > 0) __builtin_memcpy(to.data, from.data, count * item_size(to.dtype));
  } else if (to.dtype == DType::float32) {
    with_element(from.dtype, [=](auto element) {
      const auto* in = static_cast<const typename decltype(element)::Stored*>(from.data);
      auto* out = static_cast<float*>(to.data);
      each(count, [=](Index i) { out[i] = element.widen(in[i]); });
    });
  } else if (from.dtype == DType::float32) {
    with_element(to.dtype, [=](auto element) {
      const auto* in = static_cast<const float*>(from.data);
      auto* out = static_cast<typename decltype(element)::Stored*>(to.data);
      each(count, [=](Index i) { out[i] = element.narrow(in[i]); });
    });
  } else {
    in_pieces(count, [=](Index begin, Index size, auto& scratch) {
      convert(from + begin, floats(scratch[0]), size);
      convert(floats(scratch[0]), to + begin, size);
    });
  }
}

// An integer dtype or bool to int64, or int64 to any dtype.
void convert_integers(Source from, Target to, Index count) {
  const auto widen = [=](auto stored, auto value_of) {
    const auto* in = static_cast<const decltype(stored)*>(from.data);
    each(count, [=, out = static_cast<Int64*>(to.data)](Index i) { out[i] = value_of(in[i]); });
  };
  const auto narrow = [=](auto stored, auto value_of) {
    const auto* in = static_cast<const Int64*>(from.data);
    auto* out = static_cast<decltype(stored)*>(to.data);
    each(count, [=](Index i) { out[i] = static_cast<decltype(stored)>(value_of(in[i])); });
  };
  const bool widens = to.dtype == DType::int64;
  const auto same = [](auto x) { return x; };
  const auto within = [=](auto stored, Int64 low, Int64 high) {
    if (widens) return widen(stored, same);
    narrow(stored, [=](Int64 x) { return integer::minimum(integer::maximum(x, low), high); });
  };
  const auto truth = [](auto x) { return x != 0; };
  switch (widens ? from.dtype : to.dtype) {
    case DType::int8:
      return within(std::int8_t{}, INT8_MIN, INT8_MAX);
    case DType::uint8:
      return within(std::uint8_t{}, 0, UINT8_MAX);
    case DType::int32:
      return within(std::int32_t{}, INT32_MIN, INT32_MAX);
    case DType::boolean:
      return widens ? widen(std::uint8_t{}, truth) : narrow(std::uint8_t{}, truth);
    case DType::float64:
      return narrow(double{}, same);
    case DType::int64:
    case DType::float32:
    case DType::bfloat16:
    case DType::float16:
      return convert(from, to, count);
  }
}

// Any dtype to float64, or float64 to any dtype. Only int32 and int64 hold more than a float does.
void convert_doubles(Source from, Target to, Index count) {
  const bool widens = to.dtype == DType::float64;
  const auto whole = [=](auto highest) {
    using T = decltype(highest);
    if (widens) {
      const auto* in = static_cast<const T*>(from.data);
      return each(count, [=, out = static_cast<double*>(to.data)](Index i) { out[i] = in[i]; });
    }
    const auto* in = static_cast<const double*>(from.data);
    const double bound = static_cast<double>(highest) + 1;
    each(count, [=, out = static_cast<T*>(to.data)](Index i) {
      const double x = __builtin_rint(in[i] == in[i] ? in[i] : 0);
      out[i] = x >= bound ? highest : static_cast<T>(x < -bound ? -bound : x);
    });
  };
  const DType other = widens ? from.dtype : to.dtype;
  if (other == DType::int32) return whole(std::int32_t{INT32_MAX});
  if (other == DType::int64) return whole(Int64{INT64_MAX});
  convert(from, to, count);
}

template <class T>
void shuffle(const T* source, const Shuffle* shuffles, Index count, T* out) {
  for (const Shuffle* s = shuffles; s < shuffles + count; ++s, out += Shuffle::kLanes) {
    for (int lane = 0; lane < Shuffle::kLanes; ++lane) {
      out[lane] = source[s->windows[s->lanes[lane] >> 3] + (s->lanes[lane] & 7)];
    }
  }
}

#ifdef __AVX2__
void shuffle(const float* source, const Shuffle* shuffles, Index count, float* out) {
  for (const Shuffle* s = shuffles; s < shuffles + count; ++s, out += Shuffle::kLanes) {
    const __m256i lanes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(s->lanes));
    const __m256 first = _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + s->windows[0]), lanes);
    const __m256 second = _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + s->windows[1]), lanes);
    const __m256 from_second = _mm256_castsi256_ps(_mm256_slli_epi32(lanes, 28));
    _mm256_storeu_ps(out, _mm256_blendv_ps(first, second, from_second));
  }
}
#endif

template <class X, class Y>
void axpy_as(float alpha, const void* x_data, const void* y_data, void* out_data, Index count) {
  const auto* x = static_cast<const typename X::Stored*>(x_data);
  const auto* y = static_cast<const typename Y::Stored*>(y_data);
  auto* out = static_cast<typename Y::Stored*>(out_data);
  each(count, [=](Index i) { out[i] = Y::narrow(alpha * X::widen(x[i]) + Y::widen(y[i])); });
}

// Two bfloat16s share a 32-bit lane, which saves moving them between lanes. A NaN made from them
// has nothing in its low half, so rounding cannot turn it into a number.
void axpy_pairs(float alpha, const void* x_data, const void* y_data, void* out_data, Index pairs) {
  using Pair [[gnu::aligned(2), gnu::may_alias]] = std::uint32_t;
  const Pair *x = static_cast<const Pair*>(x_data), *y = static_cast<const Pair*>(y_data);
  Pair* out = static_cast<Pair*>(out_data);
  constexpr std::uint32_t kHigh = 0xffff0000;
  const auto sum = [=](std::uint32_t a, std::uint32_t b) {
    return BFloat16::nearest_even(bits_of(alpha * float_of(a) + float_of(b)));
  };
  each(pairs, [=](Index i) {
    out[i] = sum(x[i] << 16, y[i] << 16) >> 16 | (sum(x[i] & kHigh, y[i] & kHigh) & kHigh);
  });
}

void axpy(float alpha, Source x, Source y, Target out, Index count) {
  const auto is = [&](DType x_dtype, DType y_dtype) {
    return x.dtype == x_dtype && y.dtype == y_dtype && out.dtype == y_dtype;
  };
  if (is(DType::float32, DType::float32)) {
    axpy_as<Float32, Float32>(alpha, x.data, y.data, out.data, count);
  } else if (is(DType::bfloat16, DType::bfloat16)) {
    const Index paired = alpha == alpha ? count - count % 2 : 0;
    axpy_pairs(alpha, x.data, y.data, out.data, paired / 2);
    axpy_as<BFloat16, BFloat16>(alpha, (x + paired).data, (y + paired).data, (out + paired).data,
                                count - paired);
  } else if (is(DType::bfloat16, DType::float32)) {
    axpy_as<BFloat16, Float32>(alpha, x.data, y.data, out.data, count);
  } else {
    in_pieces(count, [=](Index begin, Index size, auto& scratch) {
      convert(x + begin, floats(scratch[0]), size);
      convert(y + begin, floats(scratch[1]), size);
      axpy_as<Float32, Float32>(alpha, scratch[0], scratch[1], scratch[1], size);
      convert(floats(scratch[1]), out + begin, size);
    });
  }
}

}  // namespace
}  // namespace kernelserve
