// Loops that treat each element alone. Part of loops.cpp.
#pragma once

#include "loops/elements.h"
#include "loops/loops.h"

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

[[gnu::flatten, gnu::noinline]] void unary(Function function, const float* in, float* out,
                                           Index count) {
  const auto map = [=](auto f) { each(count, [=](Index i) { out[i] = f(in[i]); }); };
  switch (function) {
    case Function::relu:
      return map([](float x) { return x < 0 ? 0 : x; });
    case Function::gelu:
      return map([](float x) { return x * normal_below(x); });
    case Function::gelu_tanh:
      return map([](float x) { return x * sigmoid(gelu_argument(x)); });
    case Function::tanh:
      return map([](float x) { return hyperbolic_tangent(x); });
    case Function::sigmoid:
      return map([](float x) { return sigmoid(x); });
    case Function::swish:
      return map([](float x) { return x * sigmoid(x); });
    case Function::exp:
      return map([](float x) { return exponential(x); });
    case Function::log:
      return map([](float x) { return logarithm(x); });
    case Function::sqrt:
      return map([](float x) { return __builtin_sqrtf(x); });
    case Function::softplus:
      return map([](float x) { return softplus(x); });
    case Function::round:
      return map([](float x) { return __builtin_rintf(x); });
    case Function::gelu_slope:
      return map([](float x) { return normal_below(x) + x * normal_density(x); });
    case Function::gelu_tanh_slope:
      return map([](float x) { return gelu_tanh_slope(x); });
    case Function::tanh_slope:
      return map([](float x) { return 4 * sigmoid_slope(2 * x); });
    case Function::sigmoid_slope:
      return map([](float x) { return sigmoid_slope(x); });
    case Function::swish_slope:
      return map([](float x) { return sigmoid(x) + x * sigmoid_slope(x); });
    default:
      if (in != out) convert(floats(in), floats(out), count);
  }
}

[[gnu::flatten]] void binary(Function function, Floats a, Floats b, float* out, Index count) {
  const auto map = [=](auto f) {
    const float *left = a.data, *right = b.data;
    if (a.period == 1) {
      each(count, [=, x = *left](Index i) { out[i] = f(x, right[i]); });
    } else if (b.period == 1) {
      each(count, [=, y = *right](Index i) { out[i] = f(left[i], y); });
    } else {
      const Index run = a.period < b.period ? a.period : b.period;
      const Index left_step = a.period == count ? run : 0, right_step = b.period == count ? run : 0;
      for (float* to = out; to < out + count; to += run, left += left_step, right += right_step) {
        each(run, [=](Index i) { to[i] = f(left[i], right[i]); });
      }
    }
  };
  switch (function) {
    case Function::subtract:
      return map([](float x, float y) { return x - y; });
    case Function::multiply:
      return map([](float x, float y) { return x * y; });
    case Function::divide:
      return map([](float x, float y) { return x / y; });
    case Function::maximum:
      return map([](float x, float y) { return (x > y) | (x != x) ? x : y; });
    case Function::minimum:
      return map([](float x, float y) { return (x < y) | (x != x) ? x : y; });
    case Function::greater:
      return map([](float x, float y) { return x > y ? 1.0f : 0.0f; });
    case Function::keep:
      return map([](float x, float y) { return y != 0 ? x : 0.0f; });
    default:
      return map([](float x, float y) { return x + y; });
  }
}

void shuffle(const float* source, const Shuffle* shuffles, Index count, float* out) {
  for (const Shuffle* s = shuffles; s < shuffles + count; ++s, out += Shuffle::kLanes) {
#ifdef __AVX2__
    const __m256i lanes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(s->lanes));
    const __m256 first = _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + s->windows[0]), lanes);
    const __m256 second = _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + s->windows[1]), lanes);
    const __m256 from_second = _mm256_castsi256_ps(_mm256_slli_epi32(lanes, 28));
    _mm256_storeu_ps(out, _mm256_blendv_ps(first, second, from_second));
#else
    for (int lane = 0; lane < Shuffle::kLanes; ++lane) {
      out[lane] = source[s->windows[s->lanes[lane] >> 3] + (s->lanes[lane] & 7)];
    }
#endif
  }
}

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
