#include "kernels/elementwise/random.h"

#include <limits>
#include <random>

#include "core/threads.h"
#include "kernels/function_kernel.h"

namespace kernelserve {
namespace {

std::uint64_t fresh_seed() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>()(device);
}

// Takes as many bits as T holds, so that nothing rounds up to 1.
template <class T>
void fill(std::uint64_t state, Index count, T* out) {
  constexpr int kBits = std::numeric_limits<T>::digits;
  constexpr T kStep = T{1} / (Int64{1} << kBits);
  parallel_for(count, 8 * kCostPerElement, [=](Index begin, Index end, int) {
    for (Index at = begin; at < end; ++at) {
      out[at] = static_cast<Int64>(random_bits(state, at) >> (64 - kBits)) * kStep;
    }
  });
}

}  // namespace

KernelPtr make_uniform(Index count, DType dtype, Int64 seed) {
  return function_kernel("kernelserve:random", [=](Arguments& arguments) {
    const std::uint64_t state = random_bits(seed < 0 ? fresh_seed() : seed, 0);
    void* out = arguments.allocate(0, dtype, count).data;
    if (dtype == DType::float64) return fill(state, count, static_cast<double*>(out));
    fill(state, count, static_cast<float*>(out));
  });
}

}  // namespace kernelserve
