// GEMMs on weights that are quantised in blocks, microkernels/block_gemm.h. oneDNN 3.2 has none.
//
// The weights come as MatMulNBits stores them, or as floats that are quantised while they are
// packed. A decoder's activations have outliers, so int8 rows get a scale for each block too.
#pragma once

#include "kernels/gemm/matrix.h"
#include "kernels/kernels.h"
#include "microkernels/block_gemm_table.h"

namespace kernelserve {

// A right-hand matrix. Only one that comes quantised in blocks has the last two.
struct Weight {
  Weight(const char* bytes) : data(bytes) {}
  Weight(const Buffer& y, const Buffer* y_scales, const Buffer* y_zero_points)
      : data(y.data),
        scales(y_scales ? y_scales->data : nullptr),
        zero_points(y_zero_points ? y_zero_points->data : nullptr) {}

  const char* data;
  const char *scales = nullptr, *zero_points = nullptr;
};

class BlockedGemm {
 public:
  static constexpr Index kWidth = 64;  // of a panel

  BlockedGemm(const BlockQuantization& given, DType precision, Index k, Index n);

  const char* name() const;
  const BlockLayout& layout() const { return layout_; }
  Index row_bytes() const;
  Index panel_bytes() const { return kWidth / layout_.strip * layout_.strip_bytes(); }

  void stage(Source from, Strides strides, Index rows, char* to) const;
  // `dtype` and `strides` are those of a float weight.
  void pack(const Weight& weight, DType dtype, Strides strides, Index panel, char* to) const;
  void multiply(const char* staged, Index rows, const char* panel, float* tile) const;
  // The K real values of one of the panel's columns.
  void read_column(const char* panel, Index column, float* out) const;

 private:
  // Where things lie in a panel.
  Index block_at(Index column, Index block) const;
  Index codes_at(Index column, Index p) const;  // the 4 from `p` on
  void put_step(const std::uint8_t* codes, Index column, Index p, char* panel) const;
  void copy_column(const Weight& weight, Index from, Index column, char* panel) const;
  void quantize_panel(Source first, Strides strides, Index columns, char* panel) const;

  BlockQuantization given_;
  bool rounds_rows_;
  Index k_, n_;
  BlockLayout layout_;
  BlockGemm gemm_;
};

}  // namespace kernelserve
