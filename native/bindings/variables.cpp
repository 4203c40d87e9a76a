// The kernels of kernels/optim/variables.h, and the state that Adam keeps.
#include "kernels/optim/variables.h"

#include "bindings/names.h"

namespace kernelserve {

void bind_variables(py::module_& module) {
  py::class_<AdamState, std::shared_ptr<AdamState>>(module, "AdamState", py::buffer_protocol())
      .def(py::init<Index>())
      .def_readwrite("steps", &AdamState::steps)
      .def_buffer([](const AdamState& state) {
        const Index bytes = 2 * state.count() * item_size(DType::float32);
        return py::buffer_info(reinterpret_cast<std::uint8_t*>(state.first()), bytes, false);
      });
  module.def("set_adam_state",
             [](Resident& variable, std::shared_ptr<AdamState> state) { variable.adam = state; });

  module.def("adam", [](double beta1, double beta2, double epsilon, double weight_decay,
                        DType param, DType grad, Index height, Index width) {
    return make_adam({beta1, beta2, epsilon, weight_decay}, param, grad, height, width);
  });
  module.def("assign", make_assign);
}

}  // namespace kernelserve
