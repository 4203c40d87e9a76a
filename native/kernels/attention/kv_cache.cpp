// The key-value cache: written in place for a sequence, or copied for a caller who carries it.
#include <cstring>

#include "core/threads.h"
#include "kernels/attention/attention.h"
#include "kernels/function_kernel.h"

namespace kernelserve {
namespace {

enum Input { kQuery, kKey, kValue, kMask, kCache, kPast, kStarts };

// The cache's pages are mapped as they are first written, which takes far longer than the copy.
constexpr Index kCostPerNewElement = 8 * kCostPerElement;

// What it writes lies past the cache's length, which only the caller moves on. So a run that fails
// or is cancelled has changed nothing.
class CachedAttention final : public Kernel {
 public:
  CachedAttention(const AttentionShape& shape, AttentionOptions options, CachePlace place)
      : shape_(shape), options_(options), place_(place) {}

  const char* run(Arguments& arguments) const override {
    const Index past = *arguments[kPast].as<Index>(), length = past + shape_.keys;
    const Index capacity = arguments[kCache].count<float>() / place_.width;
    if (past < 0 || length > capacity) throw std::logic_error("the key-value cache is too small");
    if (const Buffer* starts = arguments.find(kStarts)) check_starts(*starts, past);

    float* const cache = const_cast<float*>(arguments[kCache].as<float>());
    float* const keys = cache + place_.keys_at * capacity;
    float* const values = cache + place_.values_at * capacity;
    const Index cost = shape_.keys * shape_.key_size * kCostPerNewElement;
    parallel_for(2 * place_.heads, cost, [&](Index task, Index end, int) {
      for (; task < end; ++task) {
        const bool is_key = task < place_.heads;
        const Index head = task % place_.heads, size = is_key ? shape_.key_size : shape_.value_size;
        const Index count = shape_.keys * size;
        std::copy_n(arguments[is_key ? kKey : kValue].as<float>() + head * count, count,
                    (is_key ? keys : values) + (head * capacity + past) * size);
      }
    });

    AttentionShape shape = shape_;
    shape.keys = length;
    stretch_heads(shape.key, capacity, shape.key_size);
    stretch_heads(shape.value, capacity, shape.value_size);
    const AttentionOperands operands{arguments[kQuery].data, reinterpret_cast<const char*>(keys),
                                     reinterpret_cast<const char*>(values),
                                     shape.mask ? stretch_mask(shape, arguments[kMask]) : nullptr};
    const Index count = element_count(shape.heads) * shape.queries * shape.value_size;
    attend(shape, options_, operands, arguments.allocate(0, shape.out.dtype, count));
    return "kernelserve:cached_attention";
  }

  Index scratch_bytes() const override {
    AttentionShape longest = shape_;
    longest.keys = kTileKeys;
    return attention_scratch_bytes(longest);
  }

 private:
  static void check_starts(const Buffer& starts, Index past) {
    for (Index sample = 0; sample < starts.count<Index>(); ++sample) {
      if (starts.as<Index>()[sample] == past) continue;
      throw InvalidValue("in a sequence, this model's attention_mask must be all ones: it has " +
                         std::to_string(starts.as<Index>()[sample]) + " for the " +
                         std::to_string(past) + " earlier positions of row " +
                         std::to_string(sample));
    }
  }

  static void stretch_heads(HeadLayout& layout, Index capacity, Index size) {
    for (Index& stride : layout.head_strides) stride *= capacity;
    layout.row_stride = size;
  }

  static const char* stretch_mask(AttentionShape& shape, const Buffer& mask) {
    HeadLayout& layout = *shape.mask;
    layout.row_stride *= shape.keys;
    Index count = (shape.queries - 1) * layout.row_stride + shape.keys;
    for (std::size_t axis = 0; axis < shape.heads.size(); ++axis) {
      count += (shape.heads[axis] - 1) * (layout.head_strides[axis] *= shape.keys);
    }
    if (mask.bytes != count * item_size(layout.dtype))
      throw std::logic_error("the mask is not for this past length");
    shape.mask_has_columns = true;
    return mask.data;
  }

  AttentionShape shape_;
  AttentionOptions options_;
  CachePlace place_;
};

}  // namespace

KernelPtr make_cached_attention(const AttentionShape& shape, AttentionOptions options,
                                CachePlace place) {
  return std::make_shared<CachedAttention>(shape, options, place);
}

KernelPtr make_append(Index batch, Index heads, Index past, Index added, Index length,
                      Index row_bytes) {
  return function_kernel("kernelserve:append", [=](Arguments& arguments) {
    const Index *starts = arguments[2].as<Index>(), latest = std::min(past, length - added);
    for (Index sample = 0; sample < batch; ++sample) {
      if (0 <= starts[sample] && starts[sample] <= latest) continue;
      throw InvalidValue("row " + std::to_string(sample) + " would continue from position " +
                         std::to_string(starts[sample]) + ", but only 0 to " +
                         std::to_string(latest) + " fit the past and the mask");
    }
    auto* out = static_cast<char*>(
        arguments.allocate(0, DType::uint8, batch * heads * length * row_bytes).data);
    parallel_for(batch * heads, length * row_bytes * 4, [&](Index head, Index end, int) {
      for (; head < end; ++head) {
        char* const first = out + head * length * row_bytes;
        char* to = std::copy_n(arguments[0].data + head * past * row_bytes,
                               starts[head / heads] * row_bytes, first);
        to = std::copy_n(arguments[1].data + head * added * row_bytes, added * row_bytes, to);
        std::fill(to, first + length * row_bytes, 0);
      }
    });
  });
}

}  // namespace kernelserve
