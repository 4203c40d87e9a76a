// The functions that build kernels.
#include "kernels/kernels.h"

#include "bindings/names.h"
#include "kernels/conv/sampling.h"
#include "kernels/elementwise/random.h"
#include "kernels/elementwise/scalar_functions.h"
#include "kernels/signal/fft.h"

namespace kernelserve {

void bind_kernels(py::module_& module) {
  using namespace py::literals;

  py::class_<Kernel, KernelPtr>(module, "Kernel")
      .def_property_readonly("scratch_bytes", &Kernel::scratch_bytes)
      .def_property_readonly("held_bytes", &Kernel::held_bytes);

  module.def("map",
             [](const std::vector<Instruction>& instructions, const std::vector<Int64>& literals,
                DType arithmetic, const std::vector<DType>& dtypes,
                const std::vector<Shape>& shapes, const Shape& shape, DType out) {
               return make_map({instructions, literals, arithmetic}, dtypes, shapes, shape, out);
             });
  module.def("cast", make_cast);
  module.def("gather", make_gather);
  module.def("check_rows", make_check_rows);
  module.def("reduce", make_reduce);
  module.def("wide_sum", make_wide_sum);
  module.def("find", make_find);
  module.def("cumsum", make_cumsum);
  module.def("softmax", make_softmax);
  module.def("layer_norm", make_layer_norm);
  module.def("layer_norm_grad", make_layer_norm_grad);
  module.def("axpy", make_axpy);
  module.def("merge_rows", make_merge_rows);
  module.def("exact_rows", make_exact_rows);
  module.def("libm", make_libm);
  module.def("bitwise", make_bitwise);
  module.def("uniform", make_uniform);
  module.def("fft", make_fft);
  module.def("grid_sample", make_grid_sample);
  module.def("roi_align", make_roi_align);

  using PlacementFields = std::tuple<Shape, Index, Shape, Index, Shape>;
  module.def("copy", [](const std::vector<PlacementFields>& fields, DType dtype, Index count) {
    std::vector<Placement> placements;
    for (const auto& [shape, from, from_strides, to, to_strides] : fields) {
      placements.push_back({shape, from, from_strides, to, to_strides});
    }
    return make_copy(placements, dtype, count);
  });

  using OperandFields = std::tuple<DType, Shape, bool>;
  const auto operand = [](const OperandFields& fields) {
    return std::apply([](const auto&... each) { return MatmulOperand{each...}; }, fields);
  };
  module.def("wide_matmul", [=](const OperandFields& x, const OperandFields& y, Index m, Index k,
                                Index n, DType out) {
    return make_wide_matmul({operand(x), operand(y), m, k, n, false}, out);
  });
  using BlockFields = std::optional<std::tuple<Index, Index, DType, std::optional<DType>>>;
  const auto in_blocks = [](const BlockFields& fields) -> std::optional<BlockQuantization> {
    if (!fields) return std::nullopt;
    return std::apply([](const auto&... each) { return BlockQuantization{each...}; }, *fields);
  };
  module.def(
      "matmul",
      [=](const OperandFields& x, const OperandFields& y, Index m, Index k, Index n,
          bool y_may_be_resident, DType precision, const BlockFields& blocks, Function activation,
          DType residual, DType out) {
        return make_matmul(
            {operand(x), operand(y), m, k, n, y_may_be_resident, precision, in_blocks(blocks)},
            activation, residual, out);
      },
      "x"_a, "y"_a, "m"_a, "k"_a, "n"_a, "y_may_be_resident"_a, "precision"_a, "blocks"_a,
      "activation"_a, "residual"_a, "out"_a);
  module.def("weight_columns", [=](const OperandFields& y, Index k, Index n, DType precision,
                                   const BlockFields& blocks) {
    const MatmulOperand x{DType::float32, {}, false};
    return make_weight_columns({x, operand(y), 1, k, n, true, precision, in_blocks(blocks)});
  });
}

}  // namespace kernelserve
