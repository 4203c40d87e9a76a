// The functions that build the kernels of convolution, pooling and resizing.
#include "kernels/conv/windows.h"

#include "bindings/names.h"

namespace kernelserve {

template <>
inline constexpr std::array kNames<Pooling>{"maximum", "average", "padded_average"};
template <>
inline constexpr std::array kNames<FusedActivation>{"clip", "hard_swish", "swish"};

}  // namespace kernelserve

template <>
struct pybind11::detail::type_caster<kernelserve::Pooling>
    : kernelserve::NameCaster<kernelserve::Pooling> {};
template <>
struct pybind11::detail::type_caster<kernelserve::FusedActivation>
    : kernelserve::NameCaster<kernelserve::FusedActivation> {};

namespace kernelserve {
namespace {

using WindowFields = std::vector<std::array<Index, 7>>;
using EpilogueFields =
    std::tuple<Function, FusedActivation, float, float, bool, bool, DType, DType>;
using SamplingFields = std::tuple<double, double, double, Index, float, bool>;
using ResizedFields = std::vector<std::tuple<Index, Index, SamplingFields>>;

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

ConvolutionShape float_layer(Index images, Index inputs, Index outputs,
                             const WindowFields& window) {
  return {images, 1, inputs, outputs, window_of(window), DType::float32, DType::float32, 0};
}

}  // namespace

void bind_windows(py::module_& module) {
  using namespace py::literals;

  module.def(
      "convolution",
      [](Index images, Index groups, Index inputs, Index outputs, const WindowFields& window,
         DType x, DType weight, Index transposed_taps, DType precision, bool size_varies,
         bool averages, bool is_gated, const EpilogueFields& epilogue) {
        return make_convolution({images, groups, inputs, outputs, window_of(window), x, weight,
                                 transposed_taps, precision, size_varies, averages, is_gated},
                                from_fields<Epilogue>(epilogue));
      },
      "images"_a, "groups"_a, "inputs"_a, "outputs"_a, "window"_a, "x"_a, "weight"_a,
      "transposed_taps"_a, "precision"_a, "size_varies"_a, "averages"_a, "is_gated"_a,
      "epilogue"_a);
  module.def("convolution_pack_growth",
             [](Index groups, Index inputs, Index outputs, const WindowFields& window, DType x,
                DType weight, DType precision) {
               return convolution_pack_growth(
                   {1, groups, inputs, outputs, window_of(window), x, weight, 0, precision});
             });
  module.def("transposes_directly", [](Index inputs, Index outputs, const WindowFields& window) {
    return transposes_directly(float_layer(1, inputs, outputs, window));
  });
  module.def("transposed_convolution",
             [](Index images, Index inputs, Index outputs, const WindowFields& window,
                const EpilogueFields& epilogue) {
               return make_transposed_convolution(float_layer(images, inputs, outputs, window),
                                                  from_fields<Epilogue>(epilogue));
             });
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
  module.def("resize", [](Index outer, const ResizedFields& fields, Index inner, DType dtype) {
    std::vector<ResizedAxis> axes;
    for (const auto& [size, out, sampling] : fields) {
      axes.push_back({size, out, from_fields<Sampling>(sampling)});
    }
    return make_resize(outer, axes, inner, dtype);
  });
}

}  // namespace kernelserve
