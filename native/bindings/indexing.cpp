// The functions that build the kernels of kernels/indexing/indexing.h.
#include "kernels/indexing/indexing.h"

#include "bindings/names.h"
#include "kernels/indexing/selection.h"

namespace kernelserve {

template <>
inline constexpr std::array kNames<Combine>{"none", "add", "mul", "max", "min", "mean"};
template <>
inline constexpr std::array kNames<PadMode>{"constant", "reflect", "replicate", "circular"};

}  // namespace kernelserve

namespace pybind11::detail {
template <>
struct type_caster<kernelserve::Combine> : kernelserve::NameCaster<kernelserve::Combine> {};
template <>
struct type_caster<kernelserve::PadMode> : kernelserve::NameCaster<kernelserve::PadMode> {};
}  // namespace pybind11::detail

namespace kernelserve {

void bind_indexing(py::module_& module) {
  module.def("take", make_take);
  module.def("locate", make_locate);
  module.def("scatter", make_scatter);
  module.def("top_k", make_top_k);
  module.def("count_true", make_count_true);
  module.def("nonzero", make_nonzero);
  module.def("suppress", make_suppress);
  module.def("sample", make_sample);
  module.def("pad", make_pad);
  module.def("range", make_range);
}

}  // namespace kernelserve
