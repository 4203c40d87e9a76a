#include "microkernels/library.h"

// Each instruction set gets a namespace of its own, or the linker could mix their inline functions.
#define KERNELSERVE_PASTE(a, b) a##b
#define KERNELSERVE_JOIN(a, b) KERNELSERVE_PASTE(a, b)
#define Eigen KERNELSERVE_JOIN(eigen_, KERNELSERVE_TARGET)
#define EIGEN_MPL2_ONLY
#define EIGEN_NO_IO
// GCC 12 takes the undefined vectors in its own AVX-512 header for mistakes.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <unsupported/Eigen/SpecialFunctions>

namespace kernelserve::library::KERNELSERVE_TARGET {
namespace {

// Eigen would give the ends of a run to scalar code that rounds differently. With whole vectors, an
// element's result does not depend on its place.
constexpr Index kBatch = 16;
using Batch = Eigen::Array<float, kBatch, 1>;

KERNELSERVE_INLINE void copy_floats(const float* from, float* to, Index size) {
  if (size == kBatch) {
    __builtin_memcpy(to, from, kBatch * sizeof(float));
  } else {
    __builtin_memcpy(to, from, size * sizeof(float));
  }
}

// Calls function(read), where read(n) gives a batch of the nth operand.
template <int kOperands, class F>
KERNELSERVE_INLINE void in_batches(const Floats* operands, float* out, Index count, F function) {
  Index run = count;
  for (int n = 0; n < kOperands; ++n) {
    if (operands[n].period > 1 && operands[n].period < run) run = operands[n].period;
  }
  for (Index start = 0; start < count; start += run) {
    for (Index at = 0; at < run; at += kBatch) {
      const Index size = run - at < kBatch ? run - at : kBatch;
      const Batch result = function([&](int n) {
        const auto [data, period] = operands[n];
        Batch batch = Batch::Constant(period == 1 ? *data : 0);
        if (period > 1) copy_floats(data + (period == count ? start : 0) + at, batch.data(), size);
        return batch;
      });
      copy_floats(result.data(), out + start + at, size);
    }
  }
}

}  // namespace

void erf(const Floats* operands, float* out, Index count) {
  in_batches<1>(operands, out, count, [](auto read) -> Batch { return read(0).erf(); });
}

void sin(const Floats* operands, float* out, Index count) {
  in_batches<1>(operands, out, count, [](auto read) -> Batch { return read(0).sin(); });
}

void cos(const Floats* operands, float* out, Index count) {
  in_batches<1>(operands, out, count, [](auto read) -> Batch { return read(0).cos(); });
}

void pow(const Floats* operands, float* out, Index count) {
  in_batches<2>(operands, out, count, [](auto read) -> Batch { return read(0).pow(read(1)); });
}

}  // namespace kernelserve::library::KERNELSERVE_TARGET
