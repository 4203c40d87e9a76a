// The Python module, in parts. service/kernelserve/_native.pyi describes it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace kernelserve {

namespace py = pybind11;

void bind_runtime(py::module_& module);
void bind_kernels(py::module_& module);
void bind_layers(py::module_& module);
void bind_variables(py::module_& module);
void bind_recurrent(py::module_& module);
void bind_indexing(py::module_& module);
void bind_windows(py::module_& module);

}  // namespace kernelserve
