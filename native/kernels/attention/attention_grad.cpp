// Attention's gradient. It computes the weights again, for one head and a block of its queries at
// a time, so its memory too is linear in the lengths.
#include <cmath>

#include "core/onednn.h"
#include "core/threads.h"
#include "kernels/attention/attention.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/gemm/backends/onednn_blas.h"

namespace kernelserve {
namespace {

enum Input { kQuery, kKey, kValue, kMask, kGradOut };
enum Output { kGradQuery, kGradKey, kGradValue, kGradScores };

// A block's weights and their gradients stay in the L2 cache.
constexpr Index kBlockScores = 1 << 16, kFewestQueries = 16, kMostQueries = 128;

void apply(Function function, float* x, float y, Index count) {
  microkernels().binary(function, {x, count}, {&y, 1}, x, count);
}

void apply(Function function, float* x, const float* y, Index count) {
  microkernels().binary(function, {x, count}, {y, count}, x, count);
}

// Some queries of one head, and the keys that any of them may see.
struct Span {
  Index head, first, queries, keys;
};

class AttentionGrad final : public Kernel {
 public:
  AttentionGrad(const AttentionShape& shape, const AttentionGradLayouts& grads,
                AttentionOptions options)
      : shape_(shape), grads_(grads), options_(options), heads_(element_count(shape.heads)) {
    const Index most = options.is_causal ? kMostQueries / 2 : kMostQueries;
    const Index fitting = std::clamp(kBlockScores / shape.keys, kFewestQueries, most);
    block_ = ceil_div(shape.queries, ceil_div(shape.queries, fitting));
    scratch_each_ = (3 * block_ + 1) * shape.keys * sizeof(float);
  }

  const char* run(Arguments& arguments) const override {
    const Index queries = shape_.queries, keys = shape_.keys;
    const Index counts[] = {queries * shape_.key_size, keys * shape_.key_size,
                            keys * shape_.value_size, queries * keys};
    float* results[4];
    for (int output = kGradQuery; output <= kGradScores; ++output) {
      const Target made = arguments.allocate(output, DType::float32, heads_ * counts[output]);
      results[output] = static_cast<float*>(made.data);
    }
    const Scratch scratches(scratch_each_);
    // A head's blocks add to the same keys, so they go in order. Rounds let a cancellation in.
    const Index query_cost =
        2 * keys * (3 * shape_.key_size + 2 * shape_.value_size + 4 * kCostPerElement);
    const Index round = block_ * ceil_div(kLongestRangeCost, block_ * query_cost);
    for (Index start = 0; start < queries; start += round) {
      const Index stop = std::min(queries, start + round);
      parallel_for(heads_, (stop - start) * query_cost, [&](Index begin, Index end, int worker) {
        for (Index head = begin; head < end; ++head) {
          for (Index first = start; first < stop; first += block_) {
            differentiate(arguments, span(head, first), results, scratches.of<float>(worker));
          }
        }
      });
    }
    return "kernelserve:attention_grad";
  }

  Index scratch_bytes() const override { return thread_count() * scratch_each_; }

 private:
  Span span(Index head, Index first) const {
    const Index queries = std::min(block_, shape_.queries - first);
    return {head, first, queries,
            options_.is_causal ? std::min(shape_.keys, first + queries) : shape_.keys};
  }

  Index offset(const HeadLayout& layout, Index head, Index row) const {
    return strided_offset(head, shape_.heads, layout.head_strides) + row * layout.row_stride;
  }

  void differentiate(const Arguments& arguments, const Span& span, float* const* results,
                     float* scratch) const {
    const auto [head, first, queries, keys] = span;
    const Index size = shape_.key_size, value_size = shape_.value_size;
    // A lone row has the stride 0, which sgemm refuses.
    const auto read = [&](Input input, const HeadLayout& layout, Index row, Index columns) {
      return BlasMatrix{arguments[input].as<float>() + offset(layout, span.head, row),
                        std::max(layout.row_stride, columns)};
    };
    const auto written = [&](Output output, const HeadLayout& layout, Index row, Index columns) {
      return Rows<float>{results[output] + offset(layout, span.head, row),
                         std::max(layout.row_stride, columns)};
    };
    // The first block starts a head's sums, and leaves zeros for the keys that it does not see.
    const auto add_to_keys = [&](Rows<float> sums, BlasMatrix x, BlasMatrix y, Index columns,
                                 float factor) {
      sgemm(x, y, span.keys, span.queries, columns, factor, span.first > 0, sums);
      for (Index key = span.keys; span.first == 0 && key < shape_.keys; ++key) {
        std::fill_n(sums.data + key * sums.stride, columns, 0.0f);
      }
    };
    const BlasMatrix query = read(kQuery, shape_.query, first, size);
    const BlasMatrix key = read(kKey, shape_.key, 0, size);
    const BlasMatrix value = read(kValue, shape_.value, 0, value_size);
    const BlasMatrix grad_out = read(kGradOut, shape_.out, first, value_size);
    const Index count = queries * keys;
    float *weights = scratch, *grads = weights + count, *slopes = grads + count;
    float* spare_row = slopes + count;

    sgemm(query, key.flipped(), queries, size, keys, options_.scale, 0, {weights, keys});
    const bool has_slopes = weigh(arguments, span, weights, slopes, spare_row);
    if (results[kGradValue]) {
      add_to_keys(written(kGradValue, grads_.value, 0, value_size), {weights, keys, true}, grad_out,
                  value_size, 1);
    }
    if (!results[kGradQuery] && !results[kGradKey] && !results[kGradScores]) return;

    sgemm(grad_out, value.flipped(), queries, value_size, keys, 1, 0, {grads, keys});
    apply(Function::multiply, grads, weights, count);
    for (Index row = 0; row < queries; ++row) {
      float total, *each = grads + row * keys;
      microkernels().sum_rows(each, keys, 1, &total);
      microkernels().axpy(-total, floats(weights + row * keys), floats(each), floats(each), keys);
      if (float* kept = results[kGradScores]) {
        kept += (head * shape_.queries + first + row) * shape_.keys;
        std::fill_n(std::copy_n(each, keys, kept), shape_.keys - keys, 0.0f);
      }
    }
    if (has_slopes) apply(Function::multiply, grads, slopes, count);
    if (results[kGradQuery]) {
      sgemm({grads, keys}, key, queries, keys, size, options_.scale, 0,
            written(kGradQuery, grads_.query, first, size));
    }
    if (results[kGradKey]) {
      add_to_keys(written(kGradKey, grads_.key, 0, size), {grads, keys, true}, query, size,
                  options_.scale);
    }
  }

  // Turns the products into weights. Says whether it has written `slopes`: how each masked score
  // moves with its product, if that is not always 1.
  bool weigh(const Arguments& arguments, const Span& span, float* scores, float* slopes,
             float* spare_row) const {
    const Index keys = span.keys, count = span.queries * keys;
    const bool fills = shape_.mask && options_.mask_mode == MaskMode::filled;
    if (const float cap = options_.softcap; cap > 0) {
      apply(Function::divide, scores, cap, count);
      microkernels().unary(Function::tanh_slope, scores, slopes, count);
      microkernels().unary(Function::tanh, scores, scores, count);
      apply(Function::multiply, scores, cap, count);
    } else if (fills) {
      std::fill_n(slopes, count, 1.0f);
    }
    bool is_blind[kMostQueries];
    for (Index query = 0; query < span.queries; ++query) {
      float* row = scores + query * keys;
      if (shape_.mask) {
        const float* terms = read_mask(arguments, span, query, spare_row);
        apply(Function::add, row, terms, keys);
        for (Index key = 0; fills && key < keys; ++key) {
          if (terms[key] != 0) row[key] = terms[key], slopes[query * keys + key] = 0;
        }
      }
      if (options_.is_causal) {
        std::fill(row + std::min(keys, span.first + query + 1), row + keys, -INFINITY);
      }
      is_blind[query] = options_.zero_masked_rows &&
                        std::all_of(row, row + keys, [](float x) { return x == -INFINITY; });
    }
    microkernels().softmax(scores, scores, span.queries, keys, false);
    for (Index query = 0; query < span.queries; ++query) {
      if (is_blind[query]) std::fill_n(scores + query * keys, keys, 0.0f);
    }
    return fills || options_.softcap > 0;
  }

  // What the mask adds to one query's scores.
  const float* read_mask(const Arguments& arguments, const Span& span, Index query,
                         float* terms) const {
    const Source source = arguments[kMask].source(shape_.mask->dtype) +
                          offset(*shape_.mask, span.head, span.first + query);
    const Index columns = shape_.mask_has_columns ? span.keys : 1;
    if (source.dtype == DType::boolean) {
      const auto* flags = static_cast<const std::uint8_t*>(source.data);
      std::transform(flags, flags + columns, terms,
                     [](bool shown) { return shown ? 0 : -INFINITY; });
    } else if (columns == span.keys) {
      return as_floats(source, columns, terms);
    } else {
      microkernels().convert(source, floats(terms), 1);
    }
    std::fill(terms + columns, terms + span.keys, terms[0]);
    return terms;
  }

  AttentionShape shape_;
  AttentionGradLayouts grads_;
  AttentionOptions options_;
  Index heads_, block_, scratch_each_;
};

}  // namespace

KernelPtr make_attention_grad(const AttentionShape& shape, const AttentionGradLayouts& grads,
                              AttentionOptions options) {
  return std::make_shared<AttentionGrad>(shape, grads, options);
}

}  // namespace kernelserve
