// What block_gemm_table.h declares. Part of microkernels.cpp.
#pragma once

#include "microkernels/attention.h"
#include "microkernels/block_gemm_table.h"
#include "microkernels/dot_gemm.h"

namespace kernelserve {
namespace {
namespace blocks {

constexpr Index kVectors = kLanes == 8 ? 2 : 4, kStrip = kVectors * kLanes, kMostRows = 4;
constexpr Index kStep = BlockLayout::kStep;

KERNELSERVE_INLINE Vector floats_of(Integers x) { return __builtin_convertvector(x, Vector); }
KERNELSERVE_INLINE Integers words_at(const char* at) {
  return Integers(load(reinterpret_cast<const float*>(at)));
}

// Folds the lanes into each other, so that all end up with the result.
template <int kSide = kLanes / 2, class Lanes, class Merge>
KERNELSERVE_INLINE Lanes across_lanes(Lanes x, const Merge& merge) {
  x = merge(x, __builtin_shuffle(x, kLaneNumbers ^ kSide));
  if constexpr (kSide > 1) return across_lanes<kSide / 2>(x, merge);
  return x;
}

[[gnu::flatten]] void quantize_row(const BlockLayout& layout, const float* x, char* out) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  const auto larger = [](Integers a, Integers b) { return a > b ? a : b; };
  const Index size = layout.size;
  char* tail = out + layout.blocks * size;
  for (Index block = 0; block < layout.blocks; ++block, x += size, out += size) {
    Integers bits{}, sums{};  // magnitudes are ordered as their bits are, with NaN highest
    for (Index at = 0; at < size; at += kLanes)
      bits = larger(bits, Integers(load(x + at)) & INT32_MAX);
    const float largest = Vector(across_lanes(bits, larger))[0];
    const float scale = clamp(largest / 127, 0x1p-126f, kInfinity) + largest * 0;
    const float inverse = 1 / scale;
    for (Index at = 0; at < size; at += kLanes) {
      const Integers steps = Integers(load(x + at) * inverse + kRounder) << 24 >> 24;
      const Bytes narrow = __builtin_convertvector(steps, Bytes);
      __builtin_memcpy(out + at, &narrow, sizeof narrow);
      sums += steps;
    }
    const int sum = across_lanes(sums, [](Integers a, Integers b) { return a + b; })[0];
    const RowBlock own{scale, -layout.middle() * sum};
    __builtin_memcpy(tail + block * sizeof own, &own, sizeof own);
  }
}

// The codes of one step for one vector of columns, as two words of four bytes.
template <int kBits>
KERNELSERVE_INLINE void load_codes(const char* step, Index v, Integers (&codes)[2]) {
  const Integers first = words_at(step + v * sizeof(Vector));
  codes[0] = kBits == 4 ? first & 0x0f0f0f0f : first;
  codes[1] =
      kBits == 4 ? first >> 4 & 0x0f0f0f0f : words_at(step + (kVectors + v) * sizeof(Vector));
}

KERNELSERVE_INLINE Vector zero_points(const BlockLayout& layout, const char* block, Index v) {
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  const char* own = block + 4 * kStrip + v * kLanes * layout.zero_point_bytes;
  if (layout.zero_point_bytes == 0) return Vector{} + static_cast<float>(layout.middle());
  if (layout.zero_point_bytes == 4) return Vector(words_at(own));
  Bytes narrow;
  __builtin_memcpy(&narrow, own, sizeof narrow);
  return floats_of(__builtin_convertvector(narrow, Integers));
}

// Adds the products of two words of codes and two of int8s, without VNNI.
struct Plain {
  template <int kBits>
  KERNELSERVE_INLINE static Integers add(Integers sum, const Integers* codes, const Integers* x) {
#ifdef __AVX2__
    using bytes::pair_products, bytes::pair_sums, bytes::Paired;
    // The products pass through 16 bits, which hold four of 4-bit codes or two of 7-bit ones.
    if (kBits == 4) return Paired::add(sum, codes, x);
    if (kBits == 7) {
      return sum +
             (pair_sums(pair_products(codes[0], x[0])) + pair_sums(pair_products(codes[1], x[1])));
    }
    const Integers low[] = {codes[0] & 0x0f0f0f0f, codes[1] & 0x0f0f0f0f};
    const Integers high[] = {codes[0] >> 4 & 0x0f0f0f0f, codes[1] >> 4 & 0x0f0f0f0f};
    return Paired::add(sum, low, x) + Paired::add(Integers{}, high, x) * 16;
#else
    for (int at = 0; at < 8; ++at) {
      const int shift = at % 4 * 8;
      sum += (codes[at / 4] >> shift & 255) * static_cast<std::int8_t>(x[at / 4][0] >> shift);
    }
    return sum;
#endif
  }
};

#ifdef __AVX512BW__
struct Vnni {
  template <int kBits>
  KERNELSERVE_INLINE static Integers add(Integers sum, const Integers* codes, const Integers* x) {
    return bytes::Vnni::add(bytes::Vnni::add(sum, codes, x), codes + 1, x + 1);
  }
};
#endif

// The first rows to pass a strip fetch it from memory, and ask for it well ahead.
template <class Kind, int kBits, Index kRows>
[[gnu::noinline]] void multiply_rows(const BlockLayout& given, Rows<const char> x,
                                     const char* strip, Rows<float> tile) {
  constexpr Index kStepBytes = kStrip * (kBits == 4 ? 4 : 8);
  const BlockLayout layout = given;
  const char* tail = x.data + layout.blocks * layout.size;
  const auto fetch = [](const char* at, Index count) {
#pragma GCC unroll 8
    for (Index line = 0; line < count; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + line +
                                                       2 * kStreamAhead));
    }
  };
  Vector totals[kRows][kVectors] = {};
  for (Index block = 0; block < layout.blocks; ++block, tail += sizeof(RowBlock)) {
    RowBlock own[kRows];
    Integers sums[kRows][kVectors];
#pragma GCC unroll 4
    for (Index row = 0; row < kRows; ++row) {
      __builtin_memcpy(own + row, tail + row * x.stride, sizeof(RowBlock));
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) sums[row][v] = Integers{} + own[row].offset;
    }
    const char *head = strip, *end = x.data + layout.size;
    fetch(head, 4 * kStrip);
    strip += layout.codes_offset();
    do {
      fetch(strip, kStepBytes);
      Integers codes[kVectors][2];
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) load_codes<kBits>(strip, v, codes[v]);
#pragma GCC unroll 4
      for (Index row = 0; row < kRows; ++row) {
        const auto* words = reinterpret_cast<const std::int32_t*>(x.data + row * x.stride);
        const Integers repeated[] = {Integers{} + words[0], Integers{} + words[1]};
#pragma GCC unroll 4
        for (Index v = 0; v < kVectors; ++v) {
          sums[row][v] = Kind::template add<kBits>(sums[row][v], codes[v], repeated);
        }
      }
      strip += kStepBytes;
    } while ((x.data += kStep) < end);
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Vector scales = Vector(words_at(head + v * sizeof(Vector)));
      if (__builtin_expect(layout.zero_point_bytes == 0, true)) {
#pragma GCC unroll 4
        for (Index row = 0; row < kRows; ++row) {
          totals[row][v] += floats_of(sums[row][v]) * (scales * own[row].scale);
        }
        continue;
      }
      const Vector excess = zero_points(layout, head, v) * (1.0f / (1 << (kBits - 1))) - 1;
#pragma GCC unroll 4
      for (Index row = 0; row < kRows; ++row) {
        const Vector sum = floats_of(sums[row][v]) + excess * static_cast<float>(own[row].offset);
        totals[row][v] += sum * (scales * own[row].scale);
      }
    }
  }
#pragma GCC unroll 4
  for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v)
      store(tile.data + row * tile.stride + v * kLanes, totals[row][v]);
  }
}

template <class Kind, int kBits, Index kRows = kMostRows>
void multiply_bits(const BlockLayout& layout, Rows<const char> x, Index rows, const char* strip,
                   Rows<float> tile) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_rows<Kind, kBits, kRows>(layout, x, strip, tile);
    x.data += kRows * x.stride;
    tile.data += kRows * tile.stride;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_bits<Kind, kBits, kRows - 1>(layout, x, rows, strip, tile);
  }
}

// Only the plain kind is given codes of 7 bits.
template <class Kind>
void multiply(const BlockLayout& layout, Rows<const char> x, Index rows, const char* strip,
              Rows<float> tile) {
  if (layout.bits == 4) return multiply_bits<Kind, 4>(layout, x, rows, strip, tile);
  if (layout.bits == 7) return multiply_bits<Plain, 7>(layout, x, rows, strip, tile);
  multiply_bits<Kind, 8>(layout, x, rows, strip, tile);
}

// Writes the real values of `count` rows of a strip, from row `first` on.
template <int kBits>
void dequantize(const BlockLayout& layout, const char* strip, Index first, Index count,
                float* out) {
  for (Index p = first; p < first + count;) {
    const char* block = strip + p / layout.size * layout.block_bytes();
    const char* step =
        block + layout.codes_offset() + p % layout.size / kStep * layout.step_bytes();
    const Index size = smaller(first + count - p, layout.size - p % layout.size);
    for (Index v = 0; v < kVectors; ++v) {
      const Vector scales = Vector(words_at(block + v * sizeof(Vector)));
      const Vector zeros = zero_points(layout, block, v);
      for (Index at = 0; at < size; at += kStep) {
        Integers codes[2];
        load_codes<kBits>(step + at / kStep * layout.step_bytes(), v, codes);
#pragma GCC unroll 8
        for (int i = 0; i < kStep; ++i) {
          const Vector code = floats_of(codes[i / 4] >> i % 4 * 8 & 255);
          store(out + (at + i) * kStrip + v * kLanes, (code - zeros) * scales);
        }
      }
    }
    p += size, out += size * kStrip;
  }
}

void multiply_floats(const BlockLayout& layout, Rows<const char> x, Index rows, const char* strip,
                     Rows<float> tile) {
  alignas(kLine) float wide[kBlockK * kStrip];
  const Index k = layout.blocks * layout.size, stride = x.stride / sizeof(float);
  for (Index p = 0; p < k; p += kBlockK) {
    const Index size = smaller(kBlockK, k - p);
    (layout.bits == 4 ? dequantize<4> : dequantize<8>)(layout, strip, p, size, wide);
    const auto next = strip + (p + size) / layout.size * layout.block_bytes();
    const Rows<const float> part{reinterpret_cast<const float*>(x.data) + p, stride};
    const Index ahead_step =
        ceil_div(layout.block_bytes(), layout.size * ceil_div(rows, kBlockRows));
    multiply_blocks<Float32>({part,
                              {wide, kStrip},
                              size,
                              p > 0,
                              tile,
                              reinterpret_cast<std::uintptr_t>(next),
                              ahead_step},
                             rows, kStrip);
  }
}

#ifdef __AVX512BW__
constexpr BlockGemm vnni = multiply<Vnni>;
#else
constexpr BlockGemm vnni = nullptr;
#endif

}  // namespace blocks

constexpr BlockMicrokernels kBlockMicrokernels = {blocks::kStrip, blocks::quantize_row,
                                                  blocks::multiply_floats,
                                                  blocks::multiply<blocks::Plain>, blocks::vnni};

}  // namespace
}  // namespace kernelserve
