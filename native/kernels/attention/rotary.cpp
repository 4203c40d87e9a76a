// Rotary position embeddings, in one pass.
#include "core/threads.h"
#include "kernels/attention/attention.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/function_kernel.h"

namespace kernelserve {
namespace {

void rotate(const float* __restrict x, const float* __restrict cos, const float* __restrict sin,
            float* __restrict out, Index half) {
  for (Index i = 0; i < half; ++i) out[i] = x[i] * cos[i] - x[half + i] * sin[i];
  for (Index i = half; i < 2 * half; ++i) out[i] = x[i] * cos[i] + x[i - half] * sin[i];
}

}  // namespace

KernelPtr make_rotary(const Shape& rows, const Shape& table_strides, Index size) {
  Shape outer = rows;
  std::vector<Shape> strides{table_strides};
  merge_dimensions(outer, strides);
  return function_kernel(
      "kernelserve:rotary", [=, count = element_count(rows)](Arguments& arguments) {
        auto* out = static_cast<float*>(arguments.allocate(0, DType::float32, count * size).data);
        parallel_for(count, 2 * (size + 16) * kCostPerElement, [&](Index row, Index end, int) {
          for (; row < end; ++row) {
            const Index at = strided_offset(row, outer, strides[0]);
            rotate(arguments[0].as<float>() + row * size, arguments[1].as<float>() + at,
                   arguments[2].as<float>() + at, out + row * size, size / 2);
          }
        });
      });
}

}  // namespace kernelserve
