// Python spells dtypes, functions and other enums as strings.
#pragma once

#include <algorithm>
#include <string_view>

#include "bindings/bindings.h"
#include "kernels/kernels.h"

namespace kernelserve {

// Each list is in the order of its enum.
template <class Enum>
constexpr std::nullptr_t kNames{};
template <>
inline constexpr std::array kNames<DType>{"float32", "bfloat16", "float16", "float64", "int8",
                                          "uint8",   "int32",    "int64",   "bool"};
#define KERNELSERVE_QUOTED(name, operands) #name,
template <>
inline constexpr std::array kNames<Function>{KERNELSERVE_FUNCTIONS(KERNELSERVE_QUOTED)};
#undef KERNELSERVE_QUOTED

template <class Enum>
struct NameCaster {
  PYBIND11_TYPE_CASTER(Enum, py::detail::const_name("str"));

  bool load(py::handle source, bool) {
    if (!py::isinstance<py::str>(source)) return false;
    const auto& names = kNames<Enum>;
    const auto found = std::find(names.begin(), names.end(), source.cast<std::string_view>());
    value = static_cast<Enum>(found - names.begin());
    return found != names.end();
  }
};

}  // namespace kernelserve

namespace pybind11::detail {
template <>
struct type_caster<kernelserve::DType> : kernelserve::NameCaster<kernelserve::DType> {};
template <>
struct type_caster<kernelserve::Function> : kernelserve::NameCaster<kernelserve::Function> {};
}  // namespace pybind11::detail
