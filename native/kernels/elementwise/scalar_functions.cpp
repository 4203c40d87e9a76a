#include "kernels/elementwise/scalar_functions.h"

#include <cmath>
#include <map>
#include <type_traits>

#include "core/threads.h"
#include "kernels/function_kernel.h"

namespace kernelserve {
namespace {

template <class T>
KernelPtr libm_kernel(const std::string& name, DType dtype) {
#define KERNELSERVE_LIBM(f)           \
  {                                   \
    #f, [](T x) { return std::f(x); } \
  }
  static const std::map<std::string, T (*)(T)> functions{
      KERNELSERVE_LIBM(tan),   KERNELSERVE_LIBM(asin),  KERNELSERVE_LIBM(acos),
      KERNELSERVE_LIBM(atan),  KERNELSERVE_LIBM(sinh),  KERNELSERVE_LIBM(cosh),
      KERNELSERVE_LIBM(asinh), KERNELSERVE_LIBM(acosh), KERNELSERVE_LIBM(atanh),
      KERNELSERVE_LIBM(expm1), KERNELSERVE_LIBM(log1p)};
#undef KERNELSERVE_LIBM
  return function_kernel("kernelserve:libm", [=, f = functions.at(name)](Arguments& arguments) {
    const T* x = arguments[0].as<T>();
    const Index count = arguments[0].count<T>();
    T* out = static_cast<T*>(arguments.allocate(0, dtype, count).data);
    parallel_for(count, 128 * kCostPerElement, [=](Index begin, Index end, int) {
      std::transform(x + begin, x + end, out + begin, f);
    });
  });
}

template <class T, class F>
KernelPtr binary_kernel(DType dtype, F f) {
  return function_kernel("kernelserve:bitwise", [=](Arguments& arguments) {
    const T *x = arguments[0].as<T>(), *y = arguments[1].as<T>();
    const Index count = arguments[0].count<T>(), step = arguments[1].count<T>() > 1;
    T* out = static_cast<T*>(arguments.allocate(0, dtype, count).data);
    parallel_for(count, 4 * kCostPerElement, [=](Index begin, Index end, int) {
      for (Index at = begin; at < end; ++at) out[at] = static_cast<T>(f(x[at], y[at * step]));
    });
  });
}

template <class T>
bool shifts_all_out(T shift) {
  return static_cast<std::make_unsigned_t<T>>(shift) >= 8 * sizeof(T);
}

template <class T>
KernelPtr bitwise_kernel(const std::string& name, DType dtype) {
  if (name == "and") return binary_kernel<T>(dtype, std::bit_and<T>());
  if (name == "or") return binary_kernel<T>(dtype, std::bit_or<T>());
  if (name == "xor") return binary_kernel<T>(dtype, std::bit_xor<T>());
  if (name == "shift_left") {
    return binary_kernel<T>(
        dtype, [](T x, T y) { return shifts_all_out(y) ? 0 : static_cast<std::uint64_t>(x) << y; });
  }
  if (name != "shift_right") throw std::invalid_argument("there is no bitwise " + name);
  return binary_kernel<T>(dtype, [](T x, T y) { return Int64{x} >> (shifts_all_out(y) ? 63 : y); });
}

}  // namespace

KernelPtr make_libm(const std::string& function, DType dtype) {
  return dtype == DType::float64 ? libm_kernel<double>(function, dtype)
                                 : libm_kernel<float>(function, dtype);
}

KernelPtr make_bitwise(const std::string& function, DType dtype) {
  if (dtype == DType::int8) return bitwise_kernel<std::int8_t>(function, dtype);
  if (dtype == DType::uint8) return bitwise_kernel<std::uint8_t>(function, dtype);
  if (dtype == DType::int32) return bitwise_kernel<std::int32_t>(function, dtype);
  if (dtype == DType::int64) return bitwise_kernel<Int64>(function, dtype);
  throw std::invalid_argument("bitwise functions take only integers");
}

}  // namespace kernelserve
