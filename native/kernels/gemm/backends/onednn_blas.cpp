#include "kernels/gemm/backends/onednn_blas.h"

#include <dnnl.hpp>
#include <mutex>

namespace kernelserve {

void sgemm(BlasMatrix x, BlasMatrix y, Index m, Index k, Index n, float alpha, float beta,
           Rows<float> out) {
  dnnl::error::wrap_c_api(
      dnnl_sgemm(x.transposed ? 'T' : 'N', y.transposed ? 'T' : 'N', m, n, k, alpha, x.data,
                 x.stride, y.data, y.stride, beta, out.data, out.stride),
      "oneDNN could not run sgemm");
}

// sgemm has three families of kernels, and generates each at its first use. These calls use them
// all.
void generate_sgemm_code() {
  static std::once_flag once;
  std::call_once(once, [] {
    const float operand[2] = {};
    float out[4];
    sgemm({operand, 1}, {operand, 1}, 1, 1, 1, 1, 0, {out, 1});
    sgemm({operand, 1}, {operand, 2}, 2, 1, 2, 1, 0, {out, 2});
    sgemm({operand, 1}, {operand, 1, true}, 2, 1, 1, 1, 0, {out, 1});
  });
}

void integer_gemm(const void* x, const void* y, Index m, Index k, Index n, void* out) {
  const std::int32_t no_offset = 0;
  dnnl::error::wrap_c_api(
      dnnl_gemm_u8s8s32('N', 'N', 'F', m, n, k, 1, static_cast<const std::uint8_t*>(x), k, 0,
                        static_cast<const std::int8_t*>(y), n, 0, 0,
                        static_cast<std::int32_t*>(out), n, &no_offset),
      "oneDNN could not run an integer gemm");
}

}  // namespace kernelserve
