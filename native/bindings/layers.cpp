// The functions that build attention, the GRU, the norms and dynamic quantisation.
#include "bindings/names.h"
#include "kernels/attention.h"
#include "kernels/dynamic_quantize.h"
#include "kernels/gru.h"
#include "kernels/norms.h"

namespace kernelserve {

void bind_layers(py::module_& module) {
  using namespace py::literals;

  using LayoutFields = std::tuple<DType, Shape, Index>;
  module.def(
      "attention",
      [](const Shape& heads, Index queries, Index keys, Index key_size, Index value_size,
         const LayoutFields& query, const LayoutFields& key, const LayoutFields& value,
         const LayoutFields& out, const std::optional<LayoutFields>& mask, bool mask_has_columns,
         float scale, float softcap, bool is_causal, bool zero_masked_rows, int spelling) {
        const auto layout = [](const LayoutFields& fields) {
          return std::apply([](const auto&... each) { return HeadLayout{each...}; }, fields);
        };
        return make_attention(
            {heads, queries, keys, key_size, value_size, layout(query), layout(key), layout(value),
             layout(out), mask ? std::optional(layout(*mask)) : std::nullopt, mask_has_columns},
            {scale, softcap, is_causal, zero_masked_rows, static_cast<Spelling>(spelling)});
      },
      "heads"_a, "queries"_a, "keys"_a, "key_size"_a, "value_size"_a, "query"_a, "key"_a, "value"_a,
      "out"_a, "mask"_a, "mask_has_columns"_a, "scale"_a, "softcap"_a, "is_causal"_a,
      "zero_masked_rows"_a, "spelling"_a = 0);

  module.def(
      "gru",
      [](SequenceLayout layout, std::optional<Index> steps, Index sequences, Index inputs,
         Index units, std::array<Index, 3> gate_blocks, bool reverse, bool linear_before_reset,
         std::array<Function, 2> activations, DType x, DType weight_x, DType weight_h,
         DType hidden) {
        return make_gru({layout, steps, sequences, inputs, units, gate_blocks, reverse,
                         linear_before_reset, x, weight_x, weight_h, hidden},
                        {activations[0], activations[1]});
      },
      "layout"_a, "steps"_a, "sequences"_a, "inputs"_a, "units"_a, "gate_blocks"_a, "reverse"_a,
      "linear_before_reset"_a, "activations"_a, "x"_a, "weight_x"_a, "weight_h"_a, "hidden"_a);

  module.def(
      "norm", [](std::array<Index, 4> shape, bool centered, DType x, DType out, float epsilon) {
        return make_norm({shape[0], shape[1], shape[2], shape[3], centered, x, out}, epsilon);
      });
  module.def("dynamic_quantize", make_dynamic_quantize);
}

}  // namespace kernelserve
