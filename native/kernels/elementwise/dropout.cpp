#include "kernels/elementwise/dropout.h"

#include <cmath>
#include <sstream>

#include "core/threads.h"
#include "kernels/elementwise/random.h"
#include "kernels/function_kernel.h"
#include "microkernels/microkernels.h"

namespace kernelserve {
namespace {

constexpr Index kBlock = 1024;

// The factors, 0 or 1 / (1 - p), of the elements from an even `first` on. A random number serves
// two.
void draw_factors(std::uint64_t state, Index first, Index count, float p, float* factors) {
  constexpr std::int32_t kLevels = 1 << 24;
  const auto dropped = static_cast<std::int32_t>(p * kLevels);
  const float choices[] = {0, p < 1 ? 1 / (1 - p) : 0};
  for (Index at = 0; at < count; at += 2) {
    const std::uint64_t bits = random_bits(state, (first + at) / 2);
    factors[at] = choices[static_cast<std::int32_t>(bits % kLevels) >= dropped];
    factors[at + 1] = choices[static_cast<std::int32_t>(bits >> 40) >= dropped];
  }
}

[[noreturn]] void refuse(const char* rule, float value) {
  std::ostringstream message;
  message << rule << ", but is " << value;
  throw InvalidValue(message.str());
}

// A large float32 has lost the digits that tell one step's seed from the next.
std::uint64_t read_seed(const Buffer& buffer, DType dtype) {
  if (dtype == DType::int64) return *buffer.as<std::uint64_t>();
  const float seed = *buffer.as<float>();
  if (!(std::abs(seed) < 0x1p24f) || seed != std::trunc(seed)) {
    refuse("seed must be int64, or a float that is whole and below 2**24", seed);
  }
  return static_cast<Int64>(seed);
}

}  // namespace

KernelPtr make_dropout(Index count, DType dtype, DType out_dtype, DType seed, float default_p) {
  return function_kernel("kernelserve:dropout", [=](Arguments& arguments) {
    const float p = arguments.scalar_or(2, default_p);
    if (!(0 <= p && p <= 1)) refuse("p must lie in [0, 1]", p);
    const std::uint64_t state = random_bits(read_seed(arguments[1], seed), 0);
    const Source x = arguments[0].source(dtype);
    const Target out = arguments.allocate(0, out_dtype, count);
    parallel_for(
        ceil_div(count, kBlock), 4 * kBlock * kCostPerElement, [&](Index begin, Index end, int) {
          float factors[kBlock], scratch[kBlock];
          for (Index at = begin * kBlock; at < end * kBlock; at += kBlock) {
            const Index size = std::min(kBlock, count - at);
            draw_factors(state, at, size, p, factors);
            float* result = floats_for(out + at, scratch);
            microkernels().binary(Function::multiply, {as_floats(x + at, size, scratch), size},
                                  {factors, size}, result, size);
            store_floats(result, out + at, size);
          }
        });
  });
}

}  // namespace kernelserve
