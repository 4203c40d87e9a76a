// The functions that build kernels.
#include "kernels/kernels.h"

#include "bindings/names.h"

namespace kernelserve {

void bind_kernels(py::module_& module) {
  using namespace py::literals;

  py::class_<Kernel, KernelPtr>(module, "Kernel")
      .def_property_readonly("scratch_bytes", &Kernel::scratch_bytes)
      .def_property_readonly("held_bytes", &Kernel::held_bytes);

  module.def("map",
             [](const std::vector<Instruction>& instructions, const std::vector<Int64>& integers,
                bool exact, const std::vector<DType>& dtypes, const std::vector<Shape>& shapes,
                const Shape& shape, DType out) {
               return make_map({instructions, integers, exact}, dtypes, shapes, shape, out);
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

  using PlacementFields = std::tuple<Shape, Index, Shape, Index, Shape>;
  module.def("copy", [](const std::vector<PlacementFields>& fields, DType dtype, Index count) {
    std::vector<Placement> placements;
    for (const auto& [shape, from, from_strides, to, to_strides] : fields) {
      placements.push_back({shape, from, from_strides, to, to_strides});
    }
    return make_copy(placements, dtype, count);
  });

  using FactorFields = std::tuple<DType, Shape, bool>;
  const auto factor = [](const FactorFields& fields) {
    return std::apply([](const auto&... each) { return Factor{each...}; }, fields);
  };
  module.def("wide_product", [=](const FactorFields& x, const FactorFields& y, Index rows,
                                 Index depth, Index columns, DType out) {
    return make_wide_product({factor(x), factor(y), rows, depth, columns, false}, out);
  });
  module.def(
      "product",
      [=](const FactorFields& x, const FactorFields& y, Index rows, Index depth, Index columns,
          bool y_may_be_resident, DType precision, Function activation, DType residual, DType out) {
        return make_product(
            {factor(x), factor(y), rows, depth, columns, y_may_be_resident, precision}, activation,
            residual, out);
      },
      "x"_a, "y"_a, "rows"_a, "depth"_a, "columns"_a, "y_may_be_resident"_a, "precision"_a,
      "activation"_a, "residual"_a, "out"_a);
}

}  // namespace kernelserve
