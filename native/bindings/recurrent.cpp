// The functions that build the recurrent layers.
#include "kernels/rnn/recurrent.h"

#include "bindings/names.h"

namespace kernelserve {
template <>
inline constexpr std::array kNames<SequenceLayout>{"packed", "time_major", "batch_major"};
}

template <>
struct pybind11::detail::type_caster<kernelserve::SequenceLayout>
    : kernelserve::NameCaster<kernelserve::SequenceLayout> {};

namespace kernelserve {
namespace {

using ShapeFields = std::tuple<SequenceLayout, std::optional<Index>, Index, Index, Index,
                               std::vector<Index>, bool, DType, DType, DType, DType>;

template <class Struct, class Fields>
Struct from(const Fields& fields) {
  return std::apply([](const auto&... each) { return Struct{each...}; }, fields);
}

}  // namespace

void bind_recurrent(py::module_& module) {
  module.def("lstm", [](const ShapeFields& shape, std::array<Function, 3> activations, DType hidden,
                        DType cell) {
    return make_lstm(from<RecurrentShape>(shape), from<LstmActivations>(activations), hidden, cell);
  });
  module.def("lstm_grad", [](const ShapeFields& shape, std::array<Function, 3> activations) {
    return make_lstm_grad(from<RecurrentShape>(shape), from<LstmActivations>(activations));
  });
  module.def("gru", [](const ShapeFields& shape, std::array<Function, 2> activations,
                       bool linear_before_reset, DType hidden) {
    return make_gru(from<RecurrentShape>(shape), from<GruActivations>(activations),
                    linear_before_reset, hidden);
  });
}

}  // namespace kernelserve
