// GEMMs whose sums stay in registers, a few rows at a time. Part of microkernels.cpp.
#pragma once

#include "microkernels/transpose.h"

namespace kernelserve {
namespace {

// A block's sums, one row of y and one element of x fill the 32 or 16 vector registers.
constexpr Index kBlockVectors = kLanes == 16 ? 4 : 3;
constexpr Index kBlockRows = kLanes == 16 ? 6 : 4;

// So many rows of y stay in the L1 cache while all the rows of x pass them.
constexpr Index kBlockK = 128;
constexpr Index kLine = 64;
// A lone row is bound by reading its weights, and asks for those this many bytes further on.
constexpr Index kStreamAhead = 2048;

// A vector of weights, widened to float32 from however they are stored.
template <class Element>
KERNELSERVE_INLINE Vector load_as(const typename Element::Stored* y) {
  if constexpr (std::is_same_v<Element, Float32>) {
    return load(y);
  } else {
    constexpr bool kIsFloat16 = std::is_same_v<Element, Float16>;
#if defined(__AVX512F__)
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(y));
    if (kIsFloat16) return _mm512_maskz_cvtph_ps(0xffff, halves);
    return Vector(Integers(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
#elif defined(__AVX2__)
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(y));
    if (kIsFloat16) return _mm256_cvtph_ps(halves);
    return Vector(Integers(_mm256_cvtepu16_epi32(halves)) << 16);
#else
    const auto widen = kIsFloat16 ? Float16::widen : BFloat16::widen;
    return Vector{widen(y[0]), widen(y[1]), widen(y[2]), widen(y[3])};
#endif
  }
}

// Some rows of x, by some of K.
template <class Element>
struct Pass {
  Rows<const float> x;
  Rows<const typename Element::Stored> y;
  Index k;
  bool adds;  // to what an earlier pass left in `out`
  Rows<float> out;
  // For each step along K, it asks for so many more bytes of what the next pass reads. Weights
  // come from far, and the processor would only start on them once they were needed.
  std::uintptr_t ahead;
  Index ahead_step;
};

// A lone row has two sums, for even and odd k, or each addition would wait for the one before.
template <Index kRows, Index kVectors, class Element>
[[gnu::noinline]] void multiply_block(const Pass<Element>& pass, Index column) {
  constexpr Index kChains = kRows == 1 ? 2 : 1;
  const float* x = pass.x.data;
  const auto* y = pass.y.data + column;
  float* out = pass.out.data + column;
  const Index x_stride = pass.x.stride, y_stride = pass.y.stride, out_stride = pass.out.stride;
  const Index k = pass.k, ahead_step = pass.ahead_step;
  std::uintptr_t ahead = pass.ahead;
  Vector sums[kChains][kRows][kVectors];
#pragma GCC unroll 6
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      sums[kChains - 1][row][v] = Vector{};
      sums[0][row][v] = pass.adds ? load(out + row * out_stride + v * kLanes) : Vector{};
    }
  }
  const auto add = [&](Index chain, Index p) {
    Vector weights[kVectors];
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v)
      weights[v] = load_as<Element>(y + p * y_stride + v * kLanes);
    if constexpr (kRows > 1) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      if (__builtin_expect(ahead_step > kLine, false)) {
        for (Index at = kLine; at < ahead_step; at += kLine) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
        }
      }
      ahead += ahead_step;
    } else {
      const auto own = reinterpret_cast<std::uintptr_t>(y + p * y_stride) + kStreamAhead;
#pragma GCC unroll 4
      for (Index at = 0; at < kVectors * kLanes * Index{sizeof *y}; at += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(own + at));
      }
    }
#pragma GCC unroll 6
    for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v)
        sums[chain][row][v] += x[row * x_stride + p] * weights[v];
    }
  };
  Index p = 0;
  for (; p + kChains <= k; p += kChains) {
    add(0, p);
    if constexpr (kChains == 2) add(1, p + 1);
  }
  if (kChains == 2 && p < k) add(0, p);
#pragma GCC unroll 6
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Vector sum =
          kChains == 2 ? sums[0][row][v] + sums[kChains - 1][row][v] : sums[0][row][v];
      __builtin_memcpy(out + row * out_stride + v * kLanes, &sum, sizeof sum);
    }
  }
}

// Takes as many whole vectors of columns as there are, and returns the first column left over.
template <Index kRows, Index kVectors = kRows == 1 ? 4 : kBlockVectors, class Element>
Index multiply_vectors(const Pass<Element>& pass, Index at, Index columns) {
  for (; at + kVectors * kLanes <= columns; at += kVectors * kLanes) {
    multiply_block<kRows, kVectors>(pass, at);
  }
  if constexpr (kVectors > 1) at = multiply_vectors<kRows, kVectors - 1>(pass, at, columns);
  return at;
}

template <Index kRows = kBlockRows, class Element>
void multiply_rows(const Pass<Element>& pass, Index rows, Index columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kRows - 1>(pass, rows, columns);
  }
  for (Index at = multiply_vectors<kRows>(pass, 0, columns); at < columns; ++at) {
    for (Index row = 0; row < kRows; ++row) {
      float& out = pass.out.data[row * pass.out.stride + at];
      out = (pass.adds ? out : 0) + sum_of(pass.k, [=, x = pass.x, y = pass.y](Index p) {
              return x.data[row * x.stride + p] * Element::widen(y.data[p * y.stride + at]);
            });
    }
  }
}

// Blocks are even, since a last one of a row or two would wait for its weights.
template <class Element>
void multiply_blocks(Pass<Element> pass, Index rows, Index columns) {
  const Index blocks = ceil_div(rows, kBlockRows);
  for (Index block = 0; block < blocks; ++block) {
    const Index height = rows / blocks + (block < rows % blocks);
    multiply_rows(pass, height, columns);
    pass.x.data += height * pass.x.stride;
    pass.out.data += height * pass.out.stride;
    pass.ahead += pass.k * pass.ahead_step;
  }
}

// 16-bit weights are widened in registers, or once for all the blocks if those are many.
template <class Element>
void gemm_of(Rows<const float> x, Index rows, Rows<const typename Element::Stored> y, Index k,
             Index columns, Rows<float> out) {
  constexpr Index kWidest = 64, kFewBlocks = 4;
  const Index blocks = ceil_div(rows, kBlockRows), row_bytes = y.stride * sizeof *y.data;
  const Index step =
      ceil_div(row_bytes, blocks) < 4 * kLine ? ceil_div(row_bytes, blocks) : 4 * kLine;
  const Index passes = blocks == 1 ? 1 : ceil_div(k, kBlockK);
  const Index most = ceil_div(k, passes);
  for (Index p = 0; p < k; p += most) {
    const Index size = k - p < most ? k - p : most;
    const auto* weights = y.data + p * y.stride;
    const auto ahead = reinterpret_cast<std::uintptr_t>(weights) + size * row_bytes;
    const Rows<const float> part{x.data + p, x.stride};
    if (sizeof *weights == 2 && blocks > kFewBlocks && y.stride <= kWidest &&
        y.stride % kLanes == 0) {
      alignas(kLine) float wide[kBlockK * kWidest];
      for (Index at = 0; at < size * y.stride; at += kLanes) {
        store(wide + at, load_as<Element>(weights + at));
      }
      multiply_blocks<Float32>({part, {wide, y.stride}, size, p > 0, out, ahead, step}, rows,
                               columns);
    } else {
      multiply_blocks<Element>({part, {weights, y.stride}, size, p > 0, out, ahead, step}, rows,
                               columns);
    }
  }
}

void gemm(Rows<const float> x, Index rows, Strided<Source> y, Index k, Index columns,
          Rows<float> out) {
  const Rows<const std::uint16_t> halves{static_cast<const std::uint16_t*>(y.first.data), y.stride};
  if (y.first.dtype == DType::bfloat16) return gemm_of<BFloat16>(x, rows, halves, k, columns, out);
  if (y.first.dtype == DType::float16) return gemm_of<Float16>(x, rows, halves, k, columns, out);
  gemm_of<Float32>(x, rows, {static_cast<const float*>(y.first.data), y.stride}, k, columns, out);
}

}  // namespace
}  // namespace kernelserve
