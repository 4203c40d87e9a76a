// Random numbers that any thread can draw for any place, so a result does not depend on threads.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// Number `index` of SplitMix64's sequence, which a thread can enter anywhere.
inline std::uint64_t random_bits(std::uint64_t state, std::uint64_t index) {
  std::uint64_t bits = state + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// -> float32 or float64 [count], uniform in [0, 1). A negative seed stands for none, and then each
// run takes a new one from the system.
KernelPtr make_uniform(Index count, DType dtype, Int64 seed);

}  // namespace kernelserve
