// The functions that build the kernels of convolution, pooling and resizing.
#include "kernels/windows.h"

#include "bindings/names.h"

namespace kernelserve {

template <>
inline constexpr std::array kNames<Pooling>{"maximum", "average", "padded_average"};
template <>
inline constexpr std::array kNames<Bend>{"clip", "hard_swish", "swish"};

}  // namespace kernelserve

template <>
struct pybind11::detail::type_caster<kernelserve::Pooling>
    : kernelserve::NameCaster<kernelserve::Pooling> {};
template <>
struct pybind11::detail::type_caster<kernelserve::Bend>
    : kernelserve::NameCaster<kernelserve::Bend> {};

namespace kernelserve {
namespace {

using WindowFields = std::vector<std::array<Index, 7>>;
using EpilogueFields = std::tuple<Function, Bend, float, float, bool, bool, DType, DType>;
using SamplingFields = std::tuple<double, double, double, Index, float, bool>;

template <class Struct, class Fields>
Struct from_fields(const Fields& fields) {
  return std::apply([](const auto&... each) { return Struct{each...}; }, fields);
}

Window window_of(const WindowFields& fields) {
  std::array<Axis, 3> axes;
  for (std::size_t axis = 0; axis < fields.size(); ++axis) {
    axes.at(axes.size() - fields.size() + axis) = from_fields<Axis>(fields[axis]);
  }
  return from_fields<Window>(axes);
}

}  // namespace

void bind_windows(py::module_& module) {
  using namespace py::literals;

  module.def(
      "convolution",
      [](Index images, Index groups, Index inputs, Index outputs, const WindowFields& window,
         DType x, DType weight, Index transposed_taps, DType precision,
         const EpilogueFields& epilogue) {
        return make_convolution({images, groups, inputs, outputs, window_of(window), x, weight,
                                 transposed_taps, precision},
                                from_fields<Epilogue>(epilogue));
      },
      "images"_a, "groups"_a, "inputs"_a, "outputs"_a, "window"_a, "x"_a, "weight"_a,
      "transposed_taps"_a, "precision"_a, "epilogue"_a);
  module.def("overlap_add", [](Index images, Index groups, Index channels,
                               const WindowFields& window, const EpilogueFields& epilogue) {
    return make_overlap_add(images, groups, channels, window_of(window),
                            from_fields<Epilogue>(epilogue));
  });
  module.def("pool", [](Pooling pooling, Index images, Index channels, const WindowFields& window,
                        DType dtype, DType out) {
    return make_pool(pooling, images, channels, window_of(window), dtype, out);
  });
  module.def("pool_indices", [](Index images, Index channels, const WindowFields& window,
                                DType dtype, const std::array<Index, 5>& strides) {
    return make_pool_indices(images, channels, window_of(window), dtype, strides);
  });
  module.def("resize", [](Index outer, Index size, Index inner, Index out,
                          const SamplingFields& sampling, DType dtype) {
    return make_resize(outer, size, inner, out, from_fields<Sampling>(sampling), dtype);
  });
}

}  // namespace kernelserve
