// Cuts attention into tasks of one head and a block of its queries. loops/attention.h runs each.
#include "kernels/attention.h"

#include "core/threads.h"
#include "kernels/broadcast.h"

namespace kernelserve {
namespace {

// A task's queries share each tile of keys, and their state stays in the L2 cache.
constexpr Index kMostQueries = 192;
// Against very many keys a task takes fewer queries, so that it lasts a few milliseconds.
constexpr Index kLongestTask = 400'000'000;
constexpr Index kVector = 16;

class Attention final : public Kernel {
 public:
  Attention(const AttentionShape& shape, AttentionOptions options)
      : shape_(shape),
        options_(options),
        heads_(element_count(shape.heads)),
        query_cost_(2 * shape.keys * (shape.key_size + shape.value_size + kCostPerElement)) {
    const Index most = std::clamp(kLongestTask / query_cost_, kVector, kMostQueries);
    const Index for_all_threads =
        std::min(ceil_div(2 * thread_count(), heads_), ceil_div(shape.queries, kTileQueries));
    const Index blocks = std::max(ceil_div(shape.queries, most), for_all_threads);
    block_ = round_up(ceil_div(shape.queries, blocks), kVector);
    scratch_each_ =
        AttentionScratch(block_, shape.keys, shape.key_size, shape.value_size).size * sizeof(float);
  }

  const char* run(Arguments& arguments) const override {
    const Target out =
        arguments.allocate(0, shape_.out.dtype, heads_ * shape_.queries * shape_.value_size);
    const Scratch scratches(scratch_each_);
    const Index blocks = ceil_div(shape_.queries, block_);
    const Index transposing = (shape_.key_size + shape_.value_size) * kCostPerElement;
    parallel_for(heads_ * blocks, block_ * (query_cost_ + transposing),
                 [&](Index begin, Index end, int worker) {
                   for (Index each = begin; each < end; ++each) {
                     loops().attend(task(arguments, out, each / blocks, each % blocks * block_),
                                    scratches.of<float>(worker));
                   }
                 });
    return "kernelserve:attention";
  }

  Index scratch_bytes() const override { return thread_count() * scratch_each_; }

 private:
  AttentionTask task(const Arguments& arguments, Target out, Index head, Index first) const {
    const auto offset = [&](const HeadLayout& layout, Index row) {
      return strided_offset(head, shape_.heads, layout.head_strides) + row * layout.row_stride;
    };
    const auto rows = [&](int input, const HeadLayout& layout, Index row) -> Strided<Source> {
      return {arguments[input].source(layout.dtype) + offset(layout, row), layout.row_stride};
    };
    return {options_,
            first,
            std::min(block_, shape_.queries - first),
            shape_.keys,
            shape_.key_size,
            shape_.value_size,
            rows(0, shape_.query, first),
            rows(1, shape_.key, 0),
            rows(2, shape_.value, 0),
            shape_.mask ? rows(3, *shape_.mask, first) : Strided<Source>{},
            shape_.mask_has_columns,
            {out + offset(shape_.out, first), shape_.out.row_stride}};
  }

  AttentionShape shape_;
  AttentionOptions options_;
  Index heads_, query_cost_, block_, scratch_each_;
};

}  // namespace

KernelPtr make_attention(const AttentionShape& shape, AttentionOptions options) {
  return std::make_shared<Attention>(shape, options);
}

}  // namespace kernelserve
