// Attention for a query or two, as in a step of decoding. Part of microkernels.cpp.
//
// attention.h gives each query a lane, and would leave most of them idle. Here the lanes run along
// a head, and then along the keys. The heads of a group take each tile of keys while it is in the
// L1 cache, so the key-value cache is read once.
#pragma once

#include "microkernels/attention.h"

namespace kernelserve {
namespace {

static_assert(kLoneHeadStep % kLanes == 0);

constexpr Index kLoneKeys = 64;  // of a tile

// Lane i of the result is the sum of the lanes of vectors[i].
template <int kSide = kLanes / 2>
KERNELSERVE_INLINE Vector sum_each(Vector (&vectors)[kLanes]) {
  constexpr Integers kUpper = kLaneNumbers + (kLaneNumbers & kSide) / kSide * int{kLanes - kSide};
#pragma GCC unroll 8
  for (int at = 0; at < kSide; ++at) {
    const Vector a = vectors[at], b = vectors[at + kSide];
    vectors[at] = __builtin_shuffle(a, b, kUpper) + __builtin_shuffle(a, b, kUpper + kSide);
  }
  if constexpr (kSide > 1) return sum_each<kSide / 2>(vectors);
  return vectors[0];
}

// The query's products with `count` keys. The lanes past those repeat the last.
KERNELSERVE_INLINE Vector dot_keys(const float* query, Rows<const float> keys, Index count,
                                   Index size) {
  Vector sums[kLanes] = {};
  for (Index at = 0; at < size; at += kLanes) {
    const Vector part = load(query + at);
    const float* key = keys.data + at;
#pragma GCC unroll 16
    for (Index lane = 0; lane < kLanes; ++lane) {
      sums[lane] += part * load(key);
      key += lane + 1 < count ? keys.stride : 0;
    }
  }
  return sum_each(sums);
}

// out = out * decay + weights * values, from column `at` on.
template <Index kVectors = 4>
KERNELSERVE_INLINE void add_weighted(const float* weights, Rows<const float> values, Index keys,
                                     Index at, Index size, float decay, float* out) {
  for (; at + kVectors * kLanes <= size; at += kVectors * kLanes) {
    Vector even[kVectors] = {}, odd[kVectors] = {};
    const auto add = [&](Vector* sums, Index key) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        sums[v] += weights[key] * load(values.data + key * values.stride + at + v * kLanes);
      }
    };
    for (Index key = 0; key + 1 < keys; key += 2) add(even, key), add(odd, key + 1);
    if (keys % 2) add(even, keys - 1);
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      float* to = out + at + v * kLanes;
      store(to, load(to) * decay + (even[v] + odd[v]));
    }
  }
  if constexpr (kVectors > 1)
    add_weighted<kVectors / 2>(weights, values, keys, at, size, decay, out);
}

KERNELSERVE_INLINE void prefetch_rows(Rows<const float> rows, Index count, Index size) {
  for (Index row = 0; row < count; ++row) {
    for (Index at = 0; at < size; at += kLine / sizeof(float)) {
      __builtin_prefetch(rows.data + row * rows.stride + at, 0, 2);
    }
  }
}

// As Attender::add_mask does.
KERNELSERVE_INLINE void mask_scores(Source mask, MaskMode mode, Index keys, float* scores) {
  float widened[kLoneKeys];
  const float* terms = widened;
  if (mask.dtype == DType::float32) {
    terms = static_cast<const float*>(mask.data);
  } else if (const auto* flags = static_cast<const std::uint8_t*>(mask.data);
             mask.dtype == DType::boolean) {
    each(keys, [&](Index i) { widened[i] = flags[i] ? 0 : -kInfinity; });
  } else {
    convert(mask, floats(widened), keys);
  }
  const bool fills = mode == MaskMode::filled;
  each(keys, [=](Index i) { scores[i] = (fills && terms[i] != 0 ? 0 : scores[i]) + terms[i]; });
}

[[gnu::flatten]] bool attend_lone(const AttentionTask& task, const LoneQuery* queries,
                                  Index count) {
  const Index key_size = task.key_size, value_size = task.value_size;
  const auto rows = [](Strided<Source> matrix, Index first) -> Rows<const float> {
    return {static_cast<const float*>(matrix.first.data) + first * matrix.stride, matrix.stride};
  };
  float tops[kMostLoneQueries];
  Vector totals[kMostLoneQueries];
  for (Index q = 0; q < count; ++q) {
    tops[q] = kLowest, totals[q] = Vector{};
    each(value_size, [out = queries[q].out](Index i) { out[i] = 0; });
  }
  for (Index first = 0; first < task.keys; first += kLoneKeys) {
    if (first > 0 && first % (256 * kLoneKeys) == 0) task.checkpoint();
    const Index keys = smaller(kLoneKeys, task.keys - first), lanes = round_up(keys, kLanes);
    for (Index q = 0; q < count; ++q) {
      alignas(kLine) float scores[kLoneKeys];
      for (Index key = 0; key < keys; key += kLanes) {
        const Index some = smaller(kLanes, keys - key), next = first + key + kLoneKeys;
        if (q == 0) prefetch_rows(rows(task.value, first + key), some, value_size);
        if (q == count - 1 && next < task.keys) {
          prefetch_rows(rows(task.key, next), smaller(kLanes, task.keys - next), key_size);
        }
        const Vector dots = dot_keys(queries[q].query, rows(task.key, first + key), some, key_size);
        store(scores + key, dots * task.options.scale);
      }
      if (const float cap = task.options.softcap; cap > 0) {
        each(lanes, [&](Index i) { scores[i] = cap * hyperbolic_tangent(scores[i] / cap); });
      }
      if (const Source mask = queries[q].mask; mask.data) {
        mask_scores(mask + first, task.options.mask_mode, keys, scores);
      }
      for (Index key = keys; key < lanes; ++key) scores[key] = -kInfinity;

      const float top =
          reduction(scores, lanes, tops[q], [](auto a, auto b) { return a > b ? a : b; });
      const float decay = exponential_below_zero(Vector{} + (tops[q] - top))[0];
      tops[q] = top, totals[q] *= decay;
      for (Index key = 0; key < lanes; key += kLanes) {
        const Vector weights = exponential_below_zero(load(scores + key) - top);
        store(scores + key, weights);
        totals[q] += weights;
      }
      add_weighted(scores, rows(task.value, first), keys, 0, value_size, decay, queries[q].out);
    }
  }
  Vector spoilt{};
  for (Index q = 0; q < count; ++q) {
    const float share = 1 / sum(reinterpret_cast<const float*>(totals + q), kLanes);
    for (float* at = queries[q].out; at < queries[q].out + value_size; at += kLanes) {
      store(at, load(at) * share);
      spoilt += load(at) * 0;
    }
  }
  return sum(reinterpret_cast<const float*>(&spoilt), kLanes) == 0;
}

}  // namespace
}  // namespace kernelserve
