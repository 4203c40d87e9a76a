// Our float32 microkernel, microkernels/gemm.h, on a panel that was packed for oneDNN.
//
// A model's weights come from beyond the L2 cache. The microkernel keeps 128 rows of a panel in the
// L1 cache and prefetches the next ones meanwhile, where oneDNN waits for them.
#pragma once

#include <optional>

#include "kernels/gemm/backends/onednn_primitives.h"
#include "kernels/gemm/matrix.h"
#include "microkernels/microkernels.h"

namespace kernelserve {

class FloatGemm {
 public:
  static constexpr const char* kName = "kernelserve:float32_gemm";

  // It reads row-major strips of columns. A plain panel is one, and inner_product's layout is
  // several. Null for any other layout.
  static std::optional<FloatGemm> reading(const OneDnnGemm& onednn, const PanelShape& panel) {
    if (!onednn.is_blocked()) return FloatGemm(panel, panel.width, 0);
    const dnnl::memory::desc& layout = onednn.layout();
    const dnnl::memory::dims blocks = layout.get_inner_blks(), strides = layout.get_strides();
    if (layout.get_inner_idxs() != dnnl::memory::dims{1, 0} ||
        strides[1] != blocks[0] * blocks[1]) {
      return std::nullopt;
    }
    return FloatGemm(panel, blocks[1], strides[0]);
  }

  void multiply(Rows<const float> x, Index rows, Source panel, float* tile) const {
    for (Index at = 0; at < panel_.width; at += strip_, panel = panel + strip_stride_) {
      microkernels().gemm(x, rows, {panel, strip_}, panel_.k, std::min(strip_, panel_.width - at),
                          {tile + at, panel_.width});
    }
  }

  void read_column(Source panel, Index column, float* out) const {
    const Source first = panel + (column / strip_ * strip_stride_ + column % strip_);
    convert_matrix(first, {1, strip_}, floats(out), panel_.k, 1, panel_.k);
  }

 private:
  FloatGemm(const PanelShape& panel, Index strip, Index strip_stride)
      : panel_(panel), strip_(strip), strip_stride_(strip_stride) {}

  PanelShape panel_;
  Index strip_, strip_stride_;
};

}  // namespace kernelserve
