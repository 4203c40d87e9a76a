#include "kernels/gemm/dynamic_quantize.h"

#include <cmath>

#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "microkernels/microkernels.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace kernelserve {
namespace {

// Plans flush subnormal numbers to zero, but a range below 3e-36 has a subnormal scale.
class KeepSubnormals {
#ifdef __SSE2__
 public:
  KeepSubnormals() { _mm_setcsr(mode_ & ~0x8040u); }
  ~KeepSubnormals() { _mm_setcsr(mode_); }

 private:
  const unsigned mode_ = _mm_getcsr();
#endif
};

// Both include zero.
Extremes extremes_of(const float* x, Index count) {
  std::vector<Extremes> found(thread_count());
  parallel_for(count, kCostPerElement / 2, [&](Index begin, Index end, int worker) {
    found[worker] = microkernels().extremes(x + begin, end - begin, found[worker]);
  });
  Extremes all{};
  for (const Extremes& part : found) {
    const float both[] = {part.lowest, part.highest};
    all = microkernels().extremes(both, 2, all);
  }
  return all;
}

}  // namespace

KernelPtr make_dynamic_quantize() {
  return function_kernel("kernelserve:dynamic_quantize", [](Arguments& arguments) {
    [[maybe_unused]] const KeepSubnormals on_the_leader;
    const float* x = arguments[0].as<float>();
    const Index count = arguments[0].count<float>();
    const auto [lowest, highest] = extremes_of(x, count);
    const float scale = highest == lowest ? 1 : (highest - lowest) / 255;
    const float zero_point = std::rint(std::min(255.0f, -lowest / scale));

    if (const Target out = arguments.allocate(0, DType::uint8, count); out.data) {
      parallel_spans(count, [&](Index at, Index size) {
        [[maybe_unused]] const KeepSubnormals on_the_worker;
        microkernels().quantize(x + at, scale, zero_point,
                                static_cast<std::uint8_t*>(out.data) + at, size);
      });
    }
    if (arguments.wants(1)) store_floats(&scale, arguments.allocate(1, DType::float32, 1), 1);
    if (arguments.wants(2)) store_floats(&zero_point, arguments.allocate(2, DType::uint8, 1), 1);
  });
}

}  // namespace kernelserve
