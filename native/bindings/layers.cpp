// The functions that build attention, the norms, dropout, a loss and dynamic quantisation.
#include "bindings/names.h"
#include "kernels/attention/attention.h"
#include "kernels/elementwise/dropout.h"
#include "kernels/gemm/dynamic_quantize.h"
#include "kernels/indexing/byte_lookup.h"
#include "kernels/norm/cross_entropy.h"
#include "kernels/norm/norms.h"

namespace kernelserve {

void bind_layers(py::module_& module) {
  using namespace py::literals;

  using LayoutFields = std::tuple<DType, Shape, Index>;
  module.def(
      "attention",
      [](const Shape& heads, Index queries, Index keys, Index key_size, Index value_size,
         const LayoutFields& query, const LayoutFields& key, const LayoutFields& value,
         const LayoutFields& out, const std::optional<LayoutFields>& mask, bool mask_has_columns,
         float scale, float softcap, bool is_causal, bool zero_masked_rows, int mask_mode,
         const std::optional<std::array<LayoutFields, 3>>& grads,
         const std::optional<std::array<Index, 4>>& cache) {
        const auto layout = [](const LayoutFields& fields) {
          return std::apply([](const auto&... each) { return HeadLayout{each...}; }, fields);
        };
        AttentionShape shape{heads,           queries,     keys,          key_size,    value_size,
                             layout(query),   layout(key), layout(value), layout(out), {},
                             mask_has_columns};
        if (mask) shape.mask = layout(*mask);
        const AttentionOptions options{scale, softcap, is_causal, zero_masked_rows,
                                       static_cast<MaskMode>(mask_mode)};
        if (cache) {
          const auto [cached_heads, keys_at, values_at, width] = *cache;
          return make_cached_attention(shape, options, {cached_heads, keys_at, values_at, width});
        }
        if (!grads) return make_attention(shape, options);
        const auto& [for_query, for_key, for_value] = *grads;
        return make_attention_grad(shape, {layout(for_query), layout(for_key), layout(for_value)},
                                   options);
      },
      "heads"_a, "queries"_a, "keys"_a, "key_size"_a, "value_size"_a, "query"_a, "key"_a, "value"_a,
      "out"_a, "mask"_a, "mask_has_columns"_a, "scale"_a, "softcap"_a, "is_causal"_a,
      "zero_masked_rows"_a, "mask_mode"_a = 0, "grads"_a = py::none(), "cache"_a = py::none());
  module.def("append", make_append);
  module.def("rotary", make_rotary);

  module.def(
      "norm", [](std::array<Index, 4> shape, bool centered, DType x, DType out, float epsilon) {
        return make_norm({shape[0], shape[1], shape[2], shape[3], centered, x, out}, epsilon);
      });
  module.def("dropout", make_dropout);
  module.def("cross_entropy", make_cross_entropy);
  module.def("cross_entropy_grad", make_cross_entropy_grad);
  module.def("dynamic_quantize", make_dynamic_quantize);
  module.def("byte_lookup", make_byte_lookup);
}

}  // namespace kernelserve
