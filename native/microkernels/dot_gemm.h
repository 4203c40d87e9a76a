// What dot_gemm_table.h declares. Part of microkernels.cpp.
#pragma once

#include "microkernels/dot_gemm_table.h"
#include "microkernels/gemm.h"
#include "microkernels/quantize.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace kernelserve {
namespace {
namespace bytes {

RowScale quantize_row(const float* x, Index count, std::uint8_t* out) {
  const auto [lowest, highest] = extremes(x, count, {});
  const float step = highest * (1.0f / 255) - lowest * (1.0f / 255);
  if (!(step < kInfinity)) {
    __builtin_memset(out, 0, count);
    return {__builtin_nanf(""), 0};
  }
  const float scale = step > 0x1p-126f ? step : 0x1p-126f, inverse = 1 / scale;
  const float origin = kRounder - lowest * inverse;  // its lowest bits are the zero point
  const auto steps = [](float rounded) {
    return static_cast<std::int32_t>(bits_of(rounded) - bits_of(kRounder));
  };
  Index i = 0;
#ifdef __AVX2__  // the compiler does not find the saturating packs
  const auto eight = [=](Index at) {
    const __m256 rounded =
        _mm256_fmadd_ps(_mm256_loadu_ps(x + at), _mm256_set1_ps(inverse), _mm256_set1_ps(origin));
    return _mm256_sub_epi32(_mm256_castps_si256(rounded), _mm256_set1_epi32(bits_of(kRounder)));
  };
  for (; i + 32 <= count; i += 32) {
    const __m256i mixed = _mm256_packus_epi16(_mm256_packs_epi32(eight(i), eight(i + 8)),
                                              _mm256_packs_epi32(eight(i + 16), eight(i + 24)));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                        _mm256_permutevar8x32_epi32(mixed, order));
  }
#endif
  each(count - i, [=](Index at) {
    const std::int32_t byte = steps(x[i + at] * inverse + origin);
    out[i + at] = static_cast<std::uint8_t>(byte < 0 ? 0 : byte > 255 ? 255 : byte);
  });
  return {scale, steps(origin)};
}

void rescale(Rows<const std::uint8_t> row_scales, ColumnScales of_columns, float* tile, Index rows,
             Index columns) {
  using Integers = std::int32_t __attribute__((vector_size(sizeof(Vector))));
  const auto [scales, sums] = of_columns;
  for (Index row = 0; row < rows; ++row, tile += columns) {
    RowScale own;
    __builtin_memcpy(&own, row_scales.data + row * row_scales.stride, sizeof own);
    Index i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      Integers column_sums;
      __builtin_memcpy(&column_sums, sums + i, sizeof column_sums);
      const Integers centred = Integers(load(tile + i)) - own.zero_point * column_sums;
      const Vector real = __builtin_convertvector(centred, Vector) * load(scales + i) * own.scale;
      __builtin_memcpy(tile + i, &real, sizeof real);
    }
    for (; i < columns; ++i) {
      const auto centred = static_cast<std::int32_t>(bits_of(tile[i])) - own.zero_point * sums[i];
      tile[i] = static_cast<float>(centred) * scales[i] * own.scale;
    }
  }
}

using Words = std::int32_t __attribute__((vector_size(sizeof(Vector))));
using Halves = std::int16_t __attribute__((vector_size(sizeof(Vector))));

// Sign-extends half a vector of bytes, and sums the neighbouring products of halves.
#if defined(__AVX512BW__)
KERNELSERVE_INLINE Words widen(const char* y) {
  return Words(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(y))));
}
KERNELSERVE_INLINE Words half_products(Words x, Words y) {
  return Words(_mm512_madd_epi16(__m512i(x), __m512i(y)));
}
#elif defined(__AVX2__)
KERNELSERVE_INLINE Words widen(const char* y) {
  return Words(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(y))));
}
KERNELSERVE_INLINE Words half_products(Words x, Words y) {
  return Words(_mm256_madd_epi16(__m256i(x), __m256i(y)));
}
#elif defined(__SSE2__)
KERNELSERVE_INLINE Words widen(const char* y) {
  const __m128i narrow = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(y));
  return Words(_mm_srai_epi16(_mm_unpacklo_epi8(narrow, narrow), 8));
}
KERNELSERVE_INLINE Words half_products(Words x, Words y) {
  return Words(_mm_madd_epi16(__m128i(x), __m128i(y)));
}
#else
KERNELSERVE_INLINE Words widen(const char* y) {
  std::int8_t __attribute__((vector_size(sizeof(Vector) / 2))) narrow;
  __builtin_memcpy(&narrow, y, sizeof narrow);
  return Words(__builtin_convertvector(narrow, Halves));
}
KERNELSERVE_INLINE Words half_products(Words x, Words y) {
  return (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
}
#endif

// Left to itself, the compiler puts off the additions of a step, or makes them in other registers
// and moves the sums back.
KERNELSERVE_INLINE Words accumulate(Words sum, Words products) {
#ifdef __AVX2__
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
  return sum;
#else
  return sum + products;
#endif
}

// Each kind of product adds kWords 32-bit words of a row, times as many of each column, to a sum.
// A block's sums and one step of its weights must leave some of the 32 or 16 vector registers.
// A word of weights is stored in kStored bytes.
struct WholeWords {
  static constexpr Index kStored = 4;
  KERNELSERVE_INLINE static Words read(const char* y) {
    return Words(load(reinterpret_cast<const float*>(y)));
  }
};

struct Widened {
  static constexpr Index kWords = 1, kMostRows = kLanes == 4 ? 2 : 6, kStored = 2;
  KERNELSERVE_INLINE static Words read(const char* y) { return widen(y); }
  KERNELSERVE_INLINE static Words add(Words sum, const Words* x, const Words* y) {
    return accumulate(sum, half_products(*x, *y));
  }
};

#ifdef __AVX2__

// The sums of neighbouring products: of unsigned by signed bytes, and of halves by one.
#ifdef __AVX512BW__
KERNELSERVE_INLINE Halves pair_products(Words x, Words y) {
  return Halves(_mm512_maddubs_epi16(__m512i(x), __m512i(y)));
}
KERNELSERVE_INLINE Words pair_sums(Halves x) {
  return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
}
#else
KERNELSERVE_INLINE Halves pair_products(Words x, Words y) {
  return Halves(_mm256_maddubs_epi16(__m256i(x), __m256i(y)));
}
KERNELSERVE_INLINE Words pair_sums(Halves x) {
  return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}
#endif

struct Bytes : WholeWords {
  static constexpr Index kWords = 1, kMostRows = kLanes == 16 ? 6 : 5;
  KERNELSERVE_INLINE static Words add(Words sum, const Words* x, const Words* y) {
    return accumulate(sum, pair_sums(pair_products(*x, *y)));
  }
};

struct Paired : WholeWords {
  static constexpr Index kWords = 2, kMostRows = 4;
  KERNELSERVE_INLINE static Words add(Words sum, const Words* x, const Words* y) {
    return sum + pair_sums(pair_products(x[0], y[0]) + pair_products(x[1], y[1]));
  }
};

#endif

#ifdef __AVX512BW__
// In assembly, so that no other code of this build comes to need these instructions.
struct Vnni : WholeWords {
  static constexpr Index kWords = 1, kMostRows = 6;
  KERNELSERVE_INLINE static Words add(Words sum, const Words* x, const Words* y) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(*x), "v"(*y));
    return sum;
  }
};

struct Bfloat16Pairs : WholeWords {
  static constexpr Index kWords = 1, kMostRows = 6;
  KERNELSERVE_INLINE static Words add(Words sum, const Words* x, const Words* y) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(*x), "v"(*y));
    return sum;
  }
};
#endif

constexpr Index kStrip = ByteLayout::kStrip, kStripVectors = kStrip / kLanes;
constexpr Index kMostStrips = kLanes == 16 ? 4 : 1;

struct Operands {
  Rows<const char> x;
  const char* y;
  Index k;
  Rows<float> out;
  // Each word of K asks for a little more of the weights that come next.
  std::uintptr_t ahead;
  Index ahead_step;
};

template <class Kind, Index kRows, Index kStrips>
[[gnu::noinline]] void multiply_block(const Operands& block) {
  constexpr Index kVectors = kStrips * kStripVectors, kWords = Kind::kWords;
  constexpr Index kStored = Kind::kStored;
  const char *x = block.x.data, *y = block.y;
  const Index k = block.k, stride = block.x.stride, step = kWords * block.ahead_step;
  std::uintptr_t ahead = block.ahead;
  Words sums[kRows][kVectors] = {};
  for (const char* end = y + k * kStrip; y < end; x += 4 * kWords, y += kStored * kWords * kStrip) {
    Words weights[kVectors][kWords];
#pragma GCC unroll 8
    for (Index at = 0; at < kVectors * kWords; ++at) {
      const Index v = at / kWords, word = at % kWords;
      const Index strip = v / kStripVectors * k * kStrip, lane = v % kStripVectors * kLanes;
      weights[v][word] = Kind::read(y + strip + (word * kStrip + lane) * kStored);
    }
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead += step;
#pragma GCC unroll 6
    for (Index row = 0; row < kRows; ++row) {
      Words repeated[kWords];
#pragma GCC unroll 2
      for (Index word = 0; word < kWords; ++word) {
        std::int32_t bits;
        __builtin_memcpy(&bits, x + row * stride + 4 * word, 4);
        repeated[word] = Words{} + bits;
      }
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        sums[row][v] = Kind::add(sums[row][v], repeated, weights[v]);
      }
    }
  }
  const Rows<float> out = block.out;
#pragma GCC unroll 6
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Words sum = sums[row][v];
      __builtin_memcpy(out.data + row * out.stride + v * kLanes, &sum, sizeof sum);
    }
  }
}

template <class Kind, Index kStrips, Index kRows = Kind::kMostRows>
void multiply_rows(Operands block, Index rows) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_block<Kind, kRows, kStrips>(block);
    block.x.data += kRows * block.x.stride;
    block.out.data += kRows * block.out.stride;
    block.ahead += block.k / Kind::kStored * block.ahead_step;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_rows<Kind, kStrips, kRows - 1>(block, rows);
  }
}

// Some strips stay in the cache while all the rows pass them. A lone block is bound by its own
// weights, so it fetches no others.
template <class Kind, Index kStrips = kMostStrips>
void multiply_strips(Operands block, Index rows, Index strips) {
  const Index blocks = ceil_div(rows, Kind::kMostRows), bytes = kStrips * kStrip * block.k;
  const Index share = blocks > 1 ? ceil_div(kStrips * kStrip * Kind::kStored, blocks) : 0;
  block.ahead_step = share < kLine / Kind::kWords ? share : kLine / Kind::kWords;
  for (; strips >= kStrips; strips -= kStrips) {
    block.ahead = reinterpret_cast<std::uintptr_t>(block.y) + bytes;
    multiply_rows<Kind, kStrips>(block, rows);
    block.y += bytes;
    block.out.data += kStrips * kStrip;
  }
  if constexpr (kStrips > 1) {
    if (strips > 0) multiply_strips<Kind, kStrips - 1>(block, rows, strips);
  }
}

template <class Kind>
void multiply(Rows<const char> x, Index rows, const char* y, Index k, Index columns, float* tile) {
  multiply_strips<Kind>({x, y, k, {tile, columns}, 0, 0}, rows, columns / kStrip);
}

#ifdef __AVX2__
constexpr DotGemm unpaired = multiply<Bytes>, paired = multiply<Paired>;
#else
constexpr DotGemm unpaired = nullptr, paired = nullptr;
#endif

#ifdef __AVX512BW__
constexpr DotGemm vnni = multiply<Vnni>, bfloat16 = multiply<Bfloat16Pairs>;
#else
constexpr DotGemm vnni = nullptr, bfloat16 = nullptr;
#endif

}  // namespace bytes

constexpr DotMicrokernels kDotMicrokernels = {bytes::quantize_row, bytes::multiply<bytes::Widened>,
                                              bytes::unpaired,     bytes::paired,
                                              bytes::vnni,         bytes::bfloat16,
                                              bytes::rescale};

}  // namespace
}  // namespace kernelserve
