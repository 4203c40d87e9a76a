// Evenly spaced numbers. Each is worked out from the start, so that no error builds up.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/indexing/indexing.h"

namespace kernelserve {
namespace {

template <class T>
void fill_range(Arguments& arguments, Index count, DType dtype) {
  const T start = *arguments[0].as<T>(), step = *arguments[1].as<T>();
  T* out = static_cast<T*>(arguments.allocate(0, dtype, count).data);
  parallel_spans(count, [=](Index at, Index size) {
    for (Index i = at; i < at + size; ++i) out[i] = start + static_cast<T>(i) * step;
  });
}

}  // namespace

KernelPtr make_range(Index count, DType dtype) {
  return function_kernel("kernelserve:range", [=](Arguments& arguments) {
    if (dtype == DType::int64) return fill_range<std::uint64_t>(arguments, count, dtype);
    fill_range<double>(arguments, count, dtype);
  });
}

}  // namespace kernelserve
