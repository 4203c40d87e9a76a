// What the attention kernel hands to its microkernel.
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

// A tile of scores is at most this many keys by this many queries, which fits the L1 cache.
constexpr Index kTileKeys = 96, kTileQueries = 64;

// The mask mode says whether the unfused steps of a model hid a key by adding to its score, or by
// filling that with the mask's value. NaN and infinity then spread just as they did through those
// steps.
enum class MaskMode { none, added, filled };

struct AttentionOptions {
  float scale;
  float softcap;  // 0 for none
  bool is_causal;
  bool zero_masked_rows;  // or else a query that may see no key gives NaN
  MaskMode mask_mode;
};

// Some queries of one head, against all of its keys.
struct AttentionTask {
  AttentionOptions options;
  Index first_query, queries, keys, key_size, value_size;
  Strided<Source> query, key, value;
  Strided<Source> mask;  // its data is null if there is none, and its stride 0 if rows are alike
  bool mask_has_columns;
  Strided<Target> out;
  void (*checkpoint)();  // called now and then along the keys, so that the plan can pause or stop
};

// One query among several that read the same float32 keys and values.
struct LoneQuery {
  const float* query;
  Source mask;  // its data is null if there is none
  float* out;
};
// Heads of these sizes can take LoneQuery's way, so many queries at a time.
constexpr Index kLoneHeadStep = 16, kMostLoneQueries = 16;

// Where each part of a task's scratch starts, in floats.
struct AttentionScratch {
  KERNELSERVE_INLINE AttentionScratch(Index queries, Index keys, Index key_size, Index value_size) {
    constexpr Index kLineFloats = 16;
    const Index lanes = round_up(queries, kLineFloats), rows = keys < kTileKeys ? keys : kTileKeys;
    const Index strip = lanes < kTileQueries ? lanes : kTileQueries;
    const auto take = [this](Index count) {
      const Index start = size;
      size += round_up(count, kLineFloats);
      return start;
    };
    states = take(lanes * (key_size + value_size + 2));
    scores = take(strip * rows);
    mask = take(strip * kTileKeys);
    key = take(rows * key_size);
    value = take(rows * value_size);
    widened = take(strip * (key_size > value_size ? key_size : value_size));
  }

  Index size = 0, states, scores, mask, key, value, widened;
};

}  // namespace kernelserve
