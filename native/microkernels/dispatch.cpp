#include <cstdlib>
#include <stdexcept>
#include <string>

#include "microkernels/microkernels.h"

namespace kernelserve {

extern const Microkernels baseline, avx2, avx512;

namespace {

const Microkernels& choose() {
  const char* variable = std::getenv("KERNELSERVE_ISA");
  const std::string limit = variable && *variable ? variable : "avx512";
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw std::invalid_argument("KERNELSERVE_ISA must be baseline, avx2 or avx512, not " + limit);
  }
#ifdef __x86_64__
  if (limit == "avx512" && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return avx512;
  }
  if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    return avx2;
  }
#endif
  return baseline;
}

}  // namespace

const Microkernels& microkernels() {
  static const Microkernels& chosen = choose();
  return chosen;
}

}  // namespace kernelserve
