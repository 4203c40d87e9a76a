// Cuts attention into tasks of one head and a block of its queries. microkernels/attention.h runs
// each, generates no code for a new length, and skips the tiles that a mask hides.
#include "kernels/attention/attention.h"

#include "core/threads.h"
#include "kernels/elementwise/broadcast.h"

namespace kernelserve {
namespace {

// A task's queries share each tile of keys, and their state stays in the L2 cache.
constexpr Index kMostQueries = 192;
// Against very many keys a task takes fewer queries, so that it lasts a few milliseconds.
constexpr Index kLongestTask = 400'000'000;
constexpr Index kVector = 16;

// So few queries of a head go through microkernels/attention_lone.h.
constexpr Index kFewQueries = 3;

class Tasks {
 public:
  Tasks(const AttentionShape& shape, AttentionOptions options)
      : shape_(shape),
        options_(options),
        heads_(element_count(shape.heads)),
        query_cost_(2 * shape.keys * (shape.key_size + shape.value_size + kCostPerElement)) {
    const Index most = std::clamp(kLongestTask / query_cost_, kVector, kMostQueries);
    const Index for_all_threads =
        std::min(ceil_div(2 * thread_count(), heads_), ceil_div(shape.queries, kTileQueries));
    const Index blocks = std::max(ceil_div(shape.queries, most), for_all_threads);
    block_ = round_up(ceil_div(shape.queries, blocks), kVector);
  }

  Index scratch_each() const {
    return AttentionScratch(block_, shape_.keys, shape_.key_size, shape_.value_size).size *
           sizeof(float);
  }

  void run(const AttentionOperands& operands, Target out) const {
    if (has_lone_queries() && run_lone(operands, out)) return;
    const Scratch scratches(scratch_each());
    const Index blocks = ceil_div(shape_.queries, block_);
    const Index transposing = (shape_.key_size + shape_.value_size) * kCostPerElement;
    parallel_rows(heads_ * blocks, block_ * (query_cost_ + transposing),
                  [&](Index begin, Index end, int worker) {
                    for (Index each = begin; each < end; ++each) {
                      microkernels().attend(
                          task(operands, out, each / blocks, each % blocks * block_),
                          scratches.of<float>(worker));
                    }
                  });
  }

 private:
  bool has_lone_queries() const {
    for (const HeadLayout* layout : {&shape_.query, &shape_.key, &shape_.value, &shape_.out}) {
      if (layout->dtype != DType::float32) return false;
    }
    return shape_.queries <= kFewQueries && !options_.is_causal &&
           (!shape_.mask || shape_.mask_has_columns) && shape_.key_size % kLoneHeadStep == 0 &&
           shape_.value_size % kLoneHeadStep == 0;
  }

  // A task takes neighbouring heads that share their keys. Returns whether all results are finite.
  bool run_lone(const AttentionOperands& operands, Target out) const {
    const bool is_shared = !shape_.key.head_strides.back() && !shape_.value.head_strides.back();
    const Index group = is_shared ? shape_.heads.back() : 1;
    const Index most = std::min(group, kMostLoneQueries / shape_.queries),
                parts = ceil_div(group, most);
    const Index reading = shape_.keys * (shape_.key_size + shape_.value_size) * kCostPerElement;
    std::atomic<bool> is_finite{true};
    parallel_rows(heads_ / group * parts, most * shape_.queries * query_cost_ + reading,
                  [&](Index begin, Index end, int) {
                    for (Index each = begin; each < end; ++each) {
                      const Index within = each % parts * most,
                                  first = each / parts * group + within;
                      LoneQuery queries[kMostLoneQueries];
                      AttentionTask own{};
                      const Index count = std::min(most, group - within) * shape_.queries;
                      for (Index at = 0; at < count; ++at) {
                        own = task(operands, out, first + at / shape_.queries, at % shape_.queries);
                        queries[at] = {static_cast<const float*>(own.query.first.data),
                                       own.mask.first, static_cast<float*>(own.out.first.data)};
                      }
                      if (!microkernels().attend_lone(own, queries, count)) is_finite = false;
                    }
                  });
    return is_finite;
  }

  AttentionTask task(const AttentionOperands& operands, Target out, Index head, Index first) const {
    const auto offset = [&](const HeadLayout& layout, Index row) {
      return strided_offset(head, shape_.heads, layout.head_strides) + row * layout.row_stride;
    };
    const auto rows = [&](const char* data, const HeadLayout& layout,
                          Index row) -> Strided<Source> {
      return {Source{layout.dtype, data} + offset(layout, row), layout.row_stride};
    };
    return {options_,
            first,
            std::min(block_, shape_.queries - first),
            shape_.keys,
            shape_.key_size,
            shape_.value_size,
            rows(operands.query, shape_.query, first),
            rows(operands.key, shape_.key, 0),
            rows(operands.value, shape_.value, 0),
            shape_.mask ? rows(operands.mask, *shape_.mask, first) : Strided<Source>{},
            shape_.mask_has_columns,
            {out + offset(shape_.out, first), shape_.out.row_stride},
            throw_if_cancelled};
  }

  const AttentionShape& shape_;
  AttentionOptions options_;
  Index heads_, query_cost_, block_;
};

class Attention final : public Kernel {
 public:
  Attention(const AttentionShape& shape, AttentionOptions options)
      : shape_(shape), options_(options) {}

  const char* run(Arguments& arguments) const override {
    const Index count = element_count(shape_.heads) * shape_.queries * shape_.value_size;
    const char* mask = shape_.mask ? arguments[3].data : nullptr;
    attend(shape_, options_, {arguments[0].data, arguments[1].data, arguments[2].data, mask},
           arguments.allocate(0, shape_.out.dtype, count));
    return "kernelserve:attention";
  }

  Index scratch_bytes() const override { return attention_scratch_bytes(shape_); }

 private:
  AttentionShape shape_;
  AttentionOptions options_;
};

}  // namespace

void attend(const AttentionShape& shape, AttentionOptions options,
            const AttentionOperands& operands, Target out) {
  Tasks(shape, options).run(operands, out);
}

Index attention_scratch_bytes(const AttentionShape& shape) {
  return thread_count() * Tasks(shape, {}).scratch_each();
}

KernelPtr make_attention(const AttentionShape& shape, AttentionOptions options) {
  return std::make_shared<Attention>(shape, options);
}

}  // namespace kernelserve
