// The loops of convolution, pooling and resizing. Part of loops.cpp.
#pragma once

#include "loops/depthwise.h"

namespace kernelserve {
namespace {

// As across(), for pixels: 24 or 40 channels are common, and their end is worth a masked vector.
template <class Body>
KERNELSERVE_INLINE void across_channels(Index channels, const Body& body) {
#ifdef __AVX512F__
  const Index whole = channels & -kLanes;
  across(whole, body);
  if (whole == channels) return;
  const auto mask = static_cast<__mmask16>((1 << (channels - whole)) - 1);
  body([=](const float* row) -> Vector { return _mm512_maskz_loadu_ps(mask, row + whole); },
       [=](float* row, Vector values) { _mm512_mask_storeu_ps(row + whole, mask, values); });
#else
  across(channels, body);
#endif
}

// x / (1 + 2^t), with 2^t = 2^n 2^f. The clip makes 2^n zero at one end and infinite at the other.
// The polynomial is a least-squares fit to 2^f, within 1e-7 of it.
KERNELSERVE_INLINE Vector swish(Vector x) {
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vector))));
  const Vector t = clipped(x * -1.44269504f, -127, 128), shifted = t + (kRounder + 127);
  const Vector f = t - (shifted - (kRounder + 127));
  const Vector high = 0.055507427f + f * (0.0096754694f + f * 0.001326698f);
  const Vector power = 1.0000001f + f * (0.69314695f + f * (0.24022122f + f * high));
  return x / (1 + power * __builtin_bit_cast(Vector, __builtin_bit_cast(Bits, shifted) << 23));
}

KERNELSERVE_INLINE float swish(float x) { return x * sigmoid(x); }

// `kUsual` promises a bias and no scales, which saves the usual layer two tests for each vector.
template <bool kUsual, class Activate>
[[gnu::flatten]] void combine_with(Rows<const float> sums, const Combination terms, Rows<float> out,
                                   Index rows, Index columns, Activate bend) {
  const auto each_row = [=](auto finish) {
    for (Index row = 0; row < rows; ++row) {
      across_channels(columns, [=](auto get, auto put) {
        auto values = get(sums.data + row * sums.stride);
        if (!kUsual && terms.scales) values *= get(terms.scales);
        if (kUsual || terms.bias) values += get(terms.bias);
        const auto residual = [=](Rows<const float> from) {
          return get(from.data + row * from.stride);
        };
        put(out.data + row * out.stride, finish(values, residual));
      });
    }
  };
  if (terms.before.data) {
    each_row([=](auto values, auto read) { return bend(values + read(terms.before)); });
  } else if (terms.after.data) {
    each_row([=](auto values, auto read) { return bend(values) + read(terms.after); });
  } else {
    each_row([=](auto values, auto) { return bend(values); });
  }
}

void combine(Rows<const float> sums, const Combination& terms, Rows<float> out, Index rows,
             Index columns) {
  const auto hard_swish = [](auto x) { return x * clipped(x * (1.0f / 6) + 0.5f, 0, 1); };
  const auto clip = [low = terms.low, high = terms.high](auto x) { return clipped(x, low, high); };
  if (terms.bend == Bend::hard_swish) {
    combine_with<false>(sums, terms, out, rows, columns, hard_swish);
  } else if (terms.bend == Bend::swish) {
    combine_with<false>(sums, terms, out, rows, columns, [](auto x) { return swish(x); });
  } else if (terms.bias && !terms.scales) {
    combine_with<true>(sums, terms, out, rows, columns, clip);
  } else {
    combine_with<false>(sums, terms, out, rows, columns, clip);
  }
}

void requantize(const float* x, Target to, Index count, float scale, float zero_point) {
  const bool rounds = to.dtype >= DType::int8;
  with_element(to.dtype, [=](auto element) {
    auto* out = static_cast<typename decltype(element)::Stored*>(to.data);
    each(count, [=](Index i) {
      const float steps = x[i] / scale;
      out[i] = element.narrow((rounds ? __builtin_rintf(steps) : steps) + zero_point);
    });
  });
}

void remove_zero_points(Rows<float> tile, const ZeroPointTerms& terms, Index rows, Index columns,
                        bool to_floats) {
  const std::uint32_t *column_terms = terms.columns, *zero_points = terms.zero_points;
  for (Index row = 0; row < rows; ++row) {
    float* sums = tile.data + row * tile.stride;
    const std::uint32_t row_term = terms.rows ? terms.rows[row] : 0;
    each(columns, [=](Index i) {
      const std::uint32_t exact = bits_of(sums[i]) - column_terms[i] - zero_points[i] * row_term;
      sums[i] = to_floats ? static_cast<float>(static_cast<std::int32_t>(exact)) : float_of(exact);
    });
  }
}

[[gnu::flatten]] void pool_line(Pooling pooling, const float* line, Index origin, const Axis& given,
                                Range outputs, Index channels, float depth, float* out) {
  const Axis axis = given;
  const Index step = axis.dilation * channels;
  for (Index at = outputs.begin; at < outputs.end; ++at, out += channels) {
    const Range taps = axis.taps(at);
    const auto slide = [&](float nothing, auto merge, float factor) {
      if (!line || taps.size() == 0) return each(channels, [=](Index i) { out[i] = nothing; });
      const float* first = line + (axis.position(at, taps.begin) - origin) * channels;
      across_channels(channels, [=](auto get, auto put) {
        auto values = get(first);
        for (Index tap = 1; tap < taps.size(); ++tap)
          values = merge(values, get(first + tap * step));
        put(out, values * factor);
      });
    };
    if (pooling == Pooling::maximum) {
      slide(-kInfinity, [](auto a, auto b) { return a == a ? (a > b ? a : b) : a; }, 1);
    } else {
      const float share = 1 / (depth * axis.counted(at, pooling == Pooling::padded_average));
      slide(0 * share, [](auto a, auto b) { return a + b; }, share);
    }
  }
}

// Along the last dimension. When enlarging, eight outputs read within one vector of the input.
template <Index kTaps>
void interpolate_elements(const float* x, [[maybe_unused]] Index size, const Interpolation table,
                          Range outputs, float* out) {
  const auto one_by_one = [=](Index begin, Index end) {
    for (Index at = begin; at < end; ++at) {
      float value = x[table.positions[at]];
      if constexpr (kTaps > 1) value *= table.weights[at];
      for (Index tap = 1, entry = at + table.count; tap < kTaps; ++tap, entry += table.count) {
        value += x[table.positions[entry]] * table.weights[entry];
      }
      out[at - outputs.begin] = value;
    }
  };
  Index at = outputs.begin;
#ifdef __AVX2__
  for (; size >= 8 && at + 8 <= outputs.end; at += 8) {
    const auto base =
        static_cast<int>(table.positions[at] < size - 8 ? table.positions[at] : size - 8);
    if (table.positions[(kTaps - 1) * table.count + at + 7] >= base + 8) {
      one_by_one(at, at + 8);
      continue;
    }
    const __m256 window = _mm256_loadu_ps(x + base);
    const auto read = [=](Index entry) {
      const auto* positions = reinterpret_cast<const __m256i*>(table.positions + entry);
      const __m256i lanes =
          _mm256_sub_epi32(_mm256_loadu_si256(positions), _mm256_set1_epi32(base));
      const __m256 values = _mm256_permutevar8x32_ps(window, lanes);
      return kTaps > 1 ? values * _mm256_loadu_ps(table.weights + entry) : values;
    };
    __m256 values = read(at);
    for (Index tap = 1; tap < kTaps; ++tap) values += read(tap * table.count + at);
    _mm256_storeu_ps(out + (at - outputs.begin), values);
  }
#endif
  one_by_one(at, outputs.end);
}

template <Index kTaps>
[[gnu::flatten]] void interpolate_with(const float* x, Index size, Index inner,
                                       const Interpolation table, Range outputs, float* out) {
  if (inner == 1) return interpolate_elements<kTaps>(x, size, table, outputs, out);
  for (Index at = outputs.begin; at < outputs.end; ++at, out += inner) {
    const float* rows[kTaps];
    float weights[kTaps];
    for (Index tap = 0; tap < kTaps; ++tap) {
      rows[tap] = x + table.positions[tap * table.count + at] * inner;
      weights[tap] = kTaps > 1 ? table.weights[tap * table.count + at] : 1;
    }
    across_channels(inner, [&](auto get, auto put) {
      auto values = get(rows[0]);
      if constexpr (kTaps > 1) values *= weights[0];
      for (Index tap = 1; tap < kTaps; ++tap) values += get(rows[tap]) * weights[tap];
      put(out, values);
    });
  }
}

void interpolate(const float* x, Index size, Index inner, const Interpolation& table, Range outputs,
                 float* out) {
  const auto loop = table.taps == 1   ? interpolate_with<1>
                    : table.taps == 2 ? interpolate_with<2>
                                      : interpolate_with<4>;
  loop(x, size, inner, table, outputs, out);
}

constexpr WindowLoops kWindowLoops = {depthwise,          combine,   requantize,
                                      remove_zero_points, pool_line, interpolate};

}  // namespace
}  // namespace kernelserve
