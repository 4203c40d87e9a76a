// The microkernels of convolution, pooling and resizing. Part of microkernels.cpp.
#pragma once

#include "microkernels/depthwise.h"
#include "microkernels/pointwise.h"
#include "microkernels/winograd.h"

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

// `kUsual` promises a bias, no scales and no gain, which saves the usual layer three tests for each
// vector.
template <bool kUsual, class Activate>
[[gnu::flatten]] void combine_with(Rows<const float> sums, const Combination terms, Rows<float> out,
                                   Index rows, Index columns, Activate activate) {
  const auto each_row = [=](auto finish) {
    for (Index row = 0; row < rows; ++row) {
      across_channels(columns, [=](auto get, auto put) {
        auto values = get(sums.data + row * sums.stride);
        if (!kUsual && terms.scales) values *= get(terms.scales);
        if (kUsual || terms.bias) values += get(terms.bias);
        const auto residual = [=](Rows<const float> from) {
          return get(from.data + row * from.stride);
        };
        const auto activation = [=](auto x) {
          return !kUsual && terms.gain ? activate(x) * get(terms.gain) + get(terms.offset)
                                       : activate(x);
        };
        put(out.data + row * out.stride, finish(values, activation, residual));
      });
    }
  };
  if (terms.before.data) {
    each_row([=](auto values, auto activation, auto read) {
      return activation(values + read(terms.before));
    });
  } else if (terms.after.data) {
    each_row([=](auto values, auto activation, auto read) {
      return activation(values) + read(terms.after);
    });
  } else {
    each_row([=](auto values, auto activation, auto) { return activation(values); });
  }
}

void combine(Rows<const float> sums, const Combination& terms, Rows<float> out, Index rows,
             Index columns) {
  const auto clip = [low = terms.low, high = terms.high](auto x) { return clipped(x, low, high); };
  if (terms.activation == FusedActivation::hard_swish) {
    combine_with<false>(sums, terms, out, rows, columns, [](auto x) { return hard_swish(x); });
  } else if (terms.activation == FusedActivation::swish) {
    combine_with<false>(sums, terms, out, rows, columns, [](auto x) { return swish(x); });
  } else if (terms.bias && !terms.scales && !terms.gain) {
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

// A count that is known at compile time, so that a loop over it is unrolled.
template <Index kCount>
struct Fixed {
  KERNELSERVE_INLINE operator Index() const { return kCount; }
};

template <Index kLines, bool kIsMaximum>
[[gnu::flatten]] void pool_line_with(const PooledLines lines, const Axis axis, Range outputs,
                                     Index channels, bool counts_padding, float* out) {
  const auto merge = [](auto a, auto b) {
    return kIsMaximum ? (a == a ? (a > b ? a : b) : a) : a + b;
  };
  const Index step = axis.dilation * channels;
  const auto share_of = [=](Index at) {
    return kIsMaximum ? 1 : 1 / (lines.depth * axis.counted(at, counts_padding));
  };
  const auto pool = [=](Index at, Index first_tap, auto taps, float share) {
    const Index first = (axis.position(at, first_tap) - lines.origin) * channels;
    across_channels(channels, [=](auto get, auto put) {
      const auto column = [=](Index offset) {
        auto values = get(lines.starts[0] + offset);
        for (Index line = 1; line < kLines; ++line) {
          values = merge(values, get(lines.starts[line] + offset));
        }
        return values;
      };
      auto values = column(first);
      for (Index tap = 1; tap < taps; ++tap) values = merge(values, column(first + tap * step));
      put(out + (at - outputs.begin) * channels, kIsMaximum ? values : values * share);
    });
  };
  // The windows that overlap no padding are all alike.
  const Range inside = steps_within(axis.position(outputs.begin), axis.stride, outputs.size(),
                                    axis.size - axis.extent() + 1);
  for (Index at = outputs.begin; at < outputs.end;) {
    const Range taps = axis.taps(at);
    const float share = share_of(at);
    const bool starts_inside = inside.size() > 0 && at == outputs.begin + inside.begin;
    const Index end = at + (starts_inside ? inside.size() : 1);
    const auto slide = [&](auto count) {
      for (; at < end; ++at) pool(at, taps.begin, count, share);
    };
    if (lines.count == 0 || taps.size() == 0) {
      float* empty = out + (at++ - outputs.begin) * channels;
      each(channels, [=](Index i) { empty[i] = kIsMaximum ? -kInfinity : 0 * share; });
    } else if (taps.size() == 2) {
      slide(Fixed<2>{});
    } else if (taps.size() == 3) {
      slide(Fixed<3>{});
    } else {
      slide(taps.size());
    }
  }
}

void pool_line(Pooling pooling, const PooledLines& lines, const Axis& axis, Range outputs,
               Index channels, float* out) {
  const bool is_maximum = pooling == Pooling::maximum;
  const auto loop =
      lines.count == 3   ? is_maximum ? pool_line_with<3, true> : pool_line_with<3, false>
        : lines.count == 2 ? is_maximum ? pool_line_with<2, true> : pool_line_with<2, false>
        : is_maximum ? pool_line_with<1, true>
                         : pool_line_with<1, false>;
  loop(lines, axis, outputs, channels, pooling == Pooling::padded_average, out);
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

constexpr WindowMicrokernels kWindowMicrokernels = {depthwise,
                                                    kLanes,
                                                    kPanelVectors* kLanes,
                                                    pointwise<>,
                                                    combine,
                                                    requantize,
                                                    remove_zero_points,
                                                    pool_line,
                                                    interpolate,
                                                    &kWinogradMicrokernels};

}  // namespace
}  // namespace kernelserve
