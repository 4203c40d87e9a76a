// Attention, a tile of scores at a time, with a running softmax. Part of microkernels.cpp.
//
// Each lane of a vector belongs to one query. So both products read keys and values an element at
// a time, where they lie, and the softmax never reduces across lanes. Only the queries and the
// result are transposed, once each.
#pragma once

#include "microkernels/attention_task.h"
#include "microkernels/gemm.h"
#include "microkernels/transpose.h"

namespace kernelserve {
namespace {

static_assert(kBlockVectors * kLanes <= kTileQueries);

constexpr float kLowest = -__FLT_MAX__;

KERNELSERVE_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

// As exponential(), in a quarter fewer steps. It is 1 at 0 and 0 at -inf.
KERNELSERVE_INLINE Vector exponential_below_zero(Vector x) {
  constexpr float kBiasedRounder = kRounder + 127;
  const Vector least = Vector{} - 88.0f;
  x = least > x ? least : x;
  const Vector shifted = x * kLog2E + kBiasedRounder, n = shifted - kBiasedRounder;
  const Vector r = x - n * kLn2High - n * kLn2Low;
  using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vector))));
  const auto power = reinterpret_cast<Vector>(reinterpret_cast<Bits>(shifted) << 23);
  // e^r for |r| <= ln(2) / 2, fitted to within 1e-7 of itself.
  const Vector high = 0.166676362f + r * (0.04189793f + r * 0.00829031472f);
  return power * (1 + r * (0.999999708f + r * (0.499991496f + r * high)));
}

// A matrix that is read an element at a time, so that it may as well be a transposed one.
struct Scalars {
  const float* data;
  Index row_stride, column_stride;
};

// Calls put(row, vector, sums) with the rows from `row` on of x[rows, K] * y[K, kVectors].
template <Index kVectors, Index kRows, class Put>
KERNELSERVE_INLINE void multiply_lanes(Scalars x, Index row, Index rows, const float* y,
                                       Index depth, const Put& put) {
  for (; row + kRows <= rows; row += kRows) {
    Vector sums[kRows][kVectors] = {};
    const float *column = x.data + row * x.row_stride, *lanes = y;
    Index left = depth;
    do {
      Vector factors[kVectors];
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) factors[v] = load(lanes + v * kLanes);
#pragma GCC unroll 8
      for (Index r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (Index v = 0; v < kVectors; ++v) sums[r][v] += column[r * x.row_stride] * factors[v];
      }
      column += x.column_stride;
      lanes += kVectors * kLanes;
    } while (--left > 0);
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) put(row + r, v, sums[r][v]);
    }
  }
  if constexpr (kRows > 1) {
    multiply_lanes<kVectors, (kRows > 4 ? 4 : kRows / 2)>(x, row, rows, y, depth, put);
  }
}

// As many queries as one block of the products takes, and their state. Rows are `width` floats.
struct Strip {
  Index first, queries, width;
  float* query;   // [key_size, width], scaled
  float* result;  // [value_size, width], not yet divided by the total
  float* top;     // the highest score so far
  float* total;   // of exp(score - top) so far
};

// Some neighbouring keys, and their values.
struct Tile {
  Index first, keys;
  Rows<const float> key, value;
};

class Attender {
 public:
  Attender(const AttentionTask& task, float* scratch)
      : task_(task),
        scratch_(scratch),
        parts_(task.queries, task.keys, task.key_size, task.value_size),
        skips_(may_skip()) {}

  void run() const {
    const Index keys = task_.options.is_causal && skips_
                           ? smaller(task_.keys, task_.first_query + task_.queries)
                           : task_.keys;
    // Rows that lie far apart compete for a few cache sets, so those read often are copied first.
    const bool is_reread = task_.queries > kTileQueries;
    for_each_strip([&](const Strip& strip) { start(strip); });
    for (Index first = 0; first < keys; first += kTileKeys) {
      if (first > 0 && first % (64 * kTileKeys) == 0) task_.checkpoint();
      const Index count = smaller(kTileKeys, keys - first);
      const Tile tile{first, count,
                      read(task_.key, first, count, task_.key_size, parts_.key, is_reread),
                      read(task_.value, first, count, task_.value_size, parts_.value, is_reread)};
      for_each_strip([&](const Strip& strip) { advance(strip, tile); });
    }
    for_each_strip([&](const Strip& strip) { finish(strip); });
  }

 private:
  enum class Masking { none, some, all };

  // Whether hidden keys can be left out. A weight of zero does not hide a value that is NaN.
  bool may_skip() const {
    if (task_.options.mask_mode == MaskMode::none) return true;
    return (task_.options.is_causal || (task_.mask.first.data && task_.keys > kTileKeys)) &&
           is_finite(task_.query, task_.queries, task_.key_size) &&
           is_finite(task_.key, task_.keys, task_.key_size) &&
           is_finite(task_.value, task_.keys, task_.value_size);
  }

  bool is_finite(Strided<Source> matrix, Index rows, Index columns) const {
    Integers spoilt{};
    for (Index row = 0; row < rows; ++row) {
      const float* data = read(matrix, row, 1, columns, parts_.widened, false).data;
      for (Index at = 0; at < columns; at += kLanes) {
        const Vector values = load_first(data + at, smaller(kLanes, columns - at));
        spoilt |= values * 0 != 0;
      }
    }
    int any = 0;
    for (Index lane = 0; lane < kLanes; ++lane) any |= spoilt[lane];
    return !any;
  }

  // Strips are even, since a narrow one keeps the multipliers less busy.
  template <class Body>
  KERNELSERVE_INLINE void for_each_strip(const Body& body) const {
    Index vectors = ceil_div(task_.queries, kLanes), first = 0;
    for (Index strips = ceil_div(vectors, kBlockVectors); strips > 0; --strips) {
      const Index width = ceil_div(vectors, strips) * kLanes;
      float* query = scratch_ + parts_.states + first * (task_.key_size + task_.value_size + 2);
      float *result = query + task_.key_size * width, *top = result + task_.value_size * width;
      body({first, smaller(width, task_.queries - first), width, query, result, top, top + width});
      first += width;
      vectors -= width / kLanes;
    }
  }

  // Rows as floats: where they are, or else copied to a part of the scratch.
  Rows<const float> read(Strided<Source> matrix, Index first, Index rows, Index columns, Index part,
                         bool densely) const {
    const Source source = matrix.first + first * matrix.stride;
    if (source.dtype == DType::float32 && (!densely || matrix.stride == columns)) {
      return {static_cast<const float*>(source.data), matrix.stride};
    }
    for (Index row = 0; row < rows; ++row) {
      convert(source + row * matrix.stride, floats(scratch_ + part + row * columns), columns);
    }
    return {scratch_ + part, columns};
  }

  void start(const Strip& strip) const {
    const Index size = task_.key_size;
    const float scale = task_.options.scale;
    for_each_column(read(task_.query, strip.first, strip.queries, size, parts_.widened, false),
                    strip.queries, size, [=](Index column, Index lane, Vector values) {
                      store(strip.query + column * strip.width + lane, values * scale);
                    });
    each(task_.value_size * strip.width, [=](Index i) { strip.result[i] = 0; });
    each(strip.width, [=](Index i) { strip.top[i] = -kInfinity, strip.total[i] = 0; });
  }

  template <Index kVectors = kBlockVectors>
  void advance(const Strip& strip, Tile tile) const {
    if constexpr (kVectors > 1) {
      if (strip.width < kVectors * kLanes) return advance<kVectors - 1>(strip, tile);
    }
    if (task_.options.is_causal && skips_) {
      tile.keys = smaller(tile.keys, task_.first_query + strip.first + strip.queries - tile.first);
      if (tile.keys <= 0) return;
    }
    const Rows<const float> mask =
        task_.mask.first.data ? read_mask(strip, tile) : Rows<const float>{};
    const Masking masking = mask.data ? classify(mask, strip, tile.keys) : Masking::none;
    if (masking == Masking::all && skips_) return;

    float* scores = scratch_ + parts_.scores;
    score<kVectors>(strip, tile, scores);
    if (const float cap = task_.options.softcap; cap > 0) {
      each(tile.keys * strip.width,
           [=](Index i) { scores[i] = cap * hyperbolic_tangent(scores[i] / cap); });
    }
    if (masking != Masking::none) add_mask(mask, strip, tile.keys, scores);
    if (task_.options.is_causal) hide_later_keys(strip, tile, scores);
    float decay[kVectors * kLanes];
    weigh<kVectors>(strip, tile.keys, scores, decay);
    add_values<kVectors>(strip, tile, scores, decay);
  }

  // The sums of a block fill the registers, and are never fewer than the 8 that hide latency.
  static constexpr Index block_rows(Index vectors) {
    const Index fitting = kBlockRows * kBlockVectors / vectors;
    return fitting < 8 ? fitting : 8;
  }

  template <Index kVectors>
  [[gnu::noinline]] void score(const Strip& strip, const Tile& tile, float* scores) const {
    multiply_lanes<kVectors, block_rows(kVectors)>(
        {tile.key.data, tile.key.stride, 1}, 0, tile.keys, strip.query, task_.key_size,
        [=](Index key, Index v, Vector sums) {
          store(scores + (key * kVectors + v) * kLanes, sums);
        });
  }

  // Turns scores into weights, and finds the `decay` of earlier ones under the new highest score.
  // The maximum may skip a NaN, but its exponential then spoils the total.
  template <Index kVectors>
  [[gnu::noinline, gnu::flatten]] static void weigh(const Strip& strip, Index keys, float* scores,
                                                    float* decay) {
    constexpr Index kWidth = kVectors * kLanes;
    Vector tops[kVectors];
    __builtin_memcpy(tops, strip.top, sizeof tops);
    for (Index key = 0; key < keys; ++key) {
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        const Vector score = load(scores + key * kWidth + v * kLanes);
        tops[v] = score > tops[v] ? score : tops[v];
      }
    }
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v) {
      const Index at = v * kLanes;
      const Vector shift = tops[v] == -kInfinity ? Vector{} : tops[v];
      const Vector factor = exponential_below_zero(load(strip.top + at) - shift);
      Vector total{};
      for (float* row = scores + at; row < scores + keys * kWidth; row += kWidth) {
        const Vector weight = exponential_below_zero(load(row) - shift);
        store(row, weight);
        total += weight;
      }
      store(strip.top + at, tops[v]);
      store(strip.total + at, load(strip.total + at) * factor + total);
      store(decay + at, factor);
    }
  }

  template <Index kVectors>
  [[gnu::noinline]] void add_values(const Strip& strip, const Tile& tile, const float* weights,
                                    const float* decay) const {
    float* result = strip.result;
    multiply_lanes<kVectors, block_rows(kVectors)>(
        {tile.value.data, 1, tile.value.stride}, 0, task_.value_size, weights, tile.keys,
        [=](Index row, Index v, Vector sums) {
          float* at = result + (row * kVectors + v) * kLanes;
          store(at, load(at) * load(decay + v * kLanes) + sums);
        });
  }

  // What the mask adds to a tile, with a row for each query; the stride is 0 if they are alike.
  Rows<const float> read_mask(const Strip& strip, const Tile& tile) const {
    const Index stride = task_.mask.stride, columns = task_.mask_has_columns ? tile.keys : 1;
    const Source source =
        task_.mask.first + (strip.first * stride + (task_.mask_has_columns ? tile.first : 0));
    if (source.dtype == DType::float32 && columns == tile.keys) {
      return {static_cast<const float*>(source.data), stride};
    }
    for (Index row = 0; row < (stride ? strip.queries : 1); ++row) {
      float* terms = scratch_ + parts_.mask + row * kTileKeys;
      if (source.dtype == DType::boolean) {
        const auto* flags = static_cast<const std::uint8_t*>(source.data) + row * stride;
        each(columns, [=](Index i) { terms[i] = flags[i] ? 0 : -kInfinity; });
      } else {
        convert(source + row * stride, floats(terms), columns);
      }
      for (Index i = columns; i < tile.keys; ++i) terms[i] = terms[0];
    }
    return {scratch_ + parts_.mask, stride ? kTileKeys : 0};
  }

  // Most tiles of a padding or causal mask hide nothing or everything. The lowest float hides a key
  // only from a query that has seen a better one: a row of nothing else weighs its keys evenly.
  static Masking classify(Rows<const float> mask, const Strip& strip, Index keys) {
    Integers adds{}, shows{};
    for (Index row = 0; row < (mask.stride ? strip.queries : 1); ++row) {
      for (Index key = 0; key < keys; key += kLanes) {
        const auto count = static_cast<int>(smaller(kLanes, keys - key));
        const Vector terms = load_first(mask.data + row * mask.stride + key, count);
        adds |= reinterpret_cast<Integers>(terms);
        shows |= (kLaneNumbers < count) & ~(terms <= kLowest);
      }
    }
    int any_adds = 0, any_shows = 0;
    for (Index lane = 0; lane < kLanes; ++lane) any_adds |= adds[lane], any_shows |= shows[lane];
    if (!(any_adds & INT32_MAX)) return Masking::none;  // -0 adds nothing either
    for (Index i = 0; i < strip.queries && !any_shows; ++i) any_shows = strip.top[i] < kLowest / 2;
    return any_shows ? Masking::some : Masking::all;
  }

  // A fill takes the score's place, even if that is NaN or infinite. A filled mask is 0 or its
  // fill, which may be any other value. A mask that no model's steps applied fills with -infinity
  // alone.
  void add_mask(Rows<const float> mask, const Strip& strip, Index keys, float* scores) const {
    const MaskMode mode = task_.options.mask_mode;
    const float hidden = mode == MaskMode::added ? __builtin_nanf("") : -kInfinity;
    const auto add = [=, width = strip.width](Index key, Index lane, Vector terms) {
      float* at = scores + key * width + lane;
      const Vector sums = load(at) + terms;
      store(at, mode == MaskMode::filled ? (terms != 0 ? terms : sums)
                                         : (terms == hidden ? terms : sums));
    };
    if (mask.stride) return for_each_column(mask, strip.queries, keys, add);
    for (Index key = 0; key < keys; ++key) {
      for (Index lane = 0; lane < strip.width; lane += kLanes) {
        add(key, lane, Vector{} + mask.data[key]);
      }
    }
  }

  void hide_later_keys(const Strip& strip, const Tile& tile, float* scores) const {
    const Index diagonal = task_.first_query + strip.first - tile.first;
    const bool adds = task_.options.mask_mode == MaskMode::added;
    for (Index key = diagonal < 0 ? 0 : diagonal + 1; key < tile.keys; ++key) {
      for (Index lane = 0; lane < smaller(key - diagonal, strip.width); lane += kLanes) {
        float* at = scores + key * strip.width + lane;
        const auto earlier = static_cast<int>(smaller(key - diagonal - lane, kLanes));
        store(at, kLaneNumbers < earlier ? (adds ? load(at) : Vector{}) - kInfinity : load(at));
      }
    }
  }

  // In the unfused steps the weights become zeros, wherever the softmax gave NaN.
  void zero_spoilt_weights(const Strip& strip) const {
    const Index size = task_.value_size;
    for (Index query = 0; query < strip.queries; ++query) {
      if (strip.total[query] > 0) continue;
      float* result = strip.result + query;
      for (Index at = 0; at < size; ++at) result[at * strip.width] = 0;
      for (Index key = 0; key < task_.keys; ++key) {
        const float* value = read(task_.value, key, 1, size, parts_.widened, false).data;
        for (Index at = 0; at < size; ++at) result[at * strip.width] += 0 * value[at];
      }
    }
  }

  void finish(const Strip& strip) const {
    const Index size = task_.value_size, stride = task_.out.stride;
    const Vector unseen = Vector{} + (task_.options.zero_masked_rows ? 0 : __builtin_nanf(""));
    for (Index lane = 0; lane < strip.width; lane += kLanes) {
      const Vector total = load(strip.total + lane), share = 1 / total;
      for (Index row = 0; row < size; ++row) {
        float* at = strip.result + row * strip.width + lane;
        store(at, total == 0 ? unseen : load(at) * share);
      }
    }
    if (task_.options.mask_mode != MaskMode::none && task_.options.zero_masked_rows) {
      zero_spoilt_weights(strip);
    }
    const Target out = task_.out.first + strip.first * stride;
    const Rows<float> rows{floats_for(out, scratch_ + parts_.widened),
                           out.dtype == DType::float32 ? stride : size};
    for_each_column({strip.result, strip.width}, size, strip.queries,
                    [=](Index query, Index at, Vector values) {
                      store_first(rows.data + query * rows.stride + at, values,
                                  smaller(kLanes, size - at));
                    });
    for (Index query = 0; rows.data != out.data && query < strip.queries; ++query) {
      convert(floats(rows.data + query * size), out + query * stride, size);
    }
  }

  const AttentionTask& task_;
  float* const scratch_;
  const AttentionScratch parts_;
  const bool skips_;
};

void attend(const AttentionTask& task, float* scratch) { Attender(task, scratch).run(); }

}  // namespace
}  // namespace kernelserve
