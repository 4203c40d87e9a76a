// The GEMM that matmul, im2col and the recurrent layers are built on.
//
// The right-hand matrix is packed into narrow panels of columns, and the back end that select.h
// chooses multiplies a block of rows by one panel into a small dense tile. The packed layout and
// the primitives do not depend on the number of rows, so every plan shares one pack and a handful
// of primitives.
#pragma once

#include <functional>

#include "core/kernel.h"
#include "kernels/gemm/matrix.h"
#include "kernels/gemm/select.h"

namespace kernelserve {

// A right-hand matrix, or several that follow each other, and which columns go into which panel.
struct PanelSource {
  DType dtype;
  Strides strides;
  Index matrices = 1;
  // With several groups, a panel takes as many columns from each: the LSTM's gates.
  std::vector<Index> group_order{0};
  // stage() and pack() round float operands to this: to int8, or to bfloat16 if the CPU has
  // instructions for it. Tiles still hold real values.
  DType precision = DType::float32;
  bool meets_few_rows = false;  // at a time, as in a step of a recurrent layer
};

// The real values behind int8 operands.
struct Quantization {
  double x_zero_point = 0;
  std::vector<float> scales;         // x's times y's, for each column of each panel
  std::vector<float> y_zero_points;  // likewise; empty if they are all zero
};

// A weight's panels. Those of a float32 GEMM are stored in 16 bits if that loses nothing, and are
// widened as they are read: the same arithmetic, from half the bytes.
struct Pack {
  std::shared_ptr<Block> block;
  Index panel_bytes = 0;
  DType stored = DType::float32;  // which means "as the GEMM computes"

  explicit operator bool() const { return block != nullptr; }
  Source panel(Index number) const { return {stored, block->data() + number * panel_bytes}; }
};

class Panels {
 public:
  static constexpr Index kMostRows = OneDnnGemm::kMostRows;

  // `rows_dtype` is the left-hand matrix's. Give a `width` to line up with another GEMM's
  // panels.
  Panels(DType rows_dtype, PanelSource source, Index k, Index n, Index width = 0);
  // For a caller that has asked the selector already.
  Panels(DType rows_dtype, PanelSource source, Index k, Index n, PanelGemm gemm);

  // Builds the primitives that multiply() needs for exactly this many rows.
  void support(Index rows);
  // Builds enough for any number up to `rows`, and all those up to `exactly` in a single call.
  void support_up_to(Index rows, Index exactly);
  // Whether multiply() needs neither of those.
  bool takes_any_rows() const { return gemm_.backend != GemmBackend::onednn_primitives; }

  Index count() const { return gemm_.count; }
  Index width() const { return gemm_.panel.width; }
  // Whether the operands are given as integers.
  bool is_integer() const { return rows_dtype_ == DType::uint8 || rows_dtype_ == DType::int8; }
  // The name of the implementation that multiplies this many rows.
  std::string name(Index rows) const;
  Index held_bytes() const {
    return gemm_.onednn ? gemm_.onednn->primitives().count() * Primitive::kHeldBytes : 0;
  }

  // The left-hand side must first be staged, unless it is dense, of this dtype and needs no
  // padding.
  bool takes_as_is(DType dtype) const {
    return !in_bytes() && !gemm_.blocks && dtype == computed() && packed_k() == k_;
  }
  Index row_bytes() const {
    if (gemm_.blocks) return gemm_.blocks->row_bytes();
    return packed_k() * (item_size(computed()) + (gemm_.widens ? sizeof(std::uint16_t) : 0));
  }
  // `sums` gets each row's sum if the GEMM is an integer one and it is not null.
  void stage(Source from, Strides strides, Index rows, char* to, std::int32_t* sums) const;

  // GEMMs with equal keys read one tensor through the same pack, and stage rows alike.
  const PackLayout& pack_key() const { return pack_key_; }
  Index panel_bytes() const { return panel_bytes_; }
  Index pack_bytes() const { return source_.matrices * count() * panel_bytes_; }
  Index pack_scratch_bytes() const;
  // Packs one panel. Panels are numbered on from one matrix to the next.
  void pack(const Weight& weight, Index panel, char* to, char* scratch, int worker) const;
  std::shared_ptr<Block> pack_all(const Weight& weight) const;
  // The pack kept for a resident tensor; null if it is not one, or is too large.
  std::shared_ptr<Block> resident_pack(const Buffer& buffer) const;
  // The same in as few bytes as will do. A weight that is quantised in blocks has the other two.
  Pack smallest_pack(const Buffer& y, const Buffer* scales, const Buffer* zero_points) const;
  // Whether read_column() can give a column's K real values.
  bool is_readable() const { return gemm_.microkernel || gemm_.blocks; }
  void read_column(const Pack& pack, Index column, float* out) const;

  // One value for each column, laid out as the panels are and padded with zeros.
  std::vector<float> arrange(const float* values, bool repeated) const;
  Quantization quantization(float x_scale, float x_zero_point, const Buffer* y_scale,
                            const Buffer* y_zero_point) const;

  Index scratchpad_bytes() const {
    return gemm_.onednn ? gemm_.onednn->primitives().scratchpad_bytes() : 0;
  }
  // tile[rows, width] = staged rows * packed panel. It holds int32 for an integer GEMM.
  void multiply(const char* staged, Index rows, const char* packed, float* tile, char* scratchpad,
                int worker) const;
  // The same for a panel of a Pack. The scratchpad needs widening_bytes() more.
  void multiply(const char* staged, Index rows, Source panel, float* tile, char* scratchpad,
                int worker) const;
  Index widening_bytes(const Pack& pack, Index rows) const {
    const bool calls_onednn = !reads_in_place() && rows > OneDnnGemm::kRowStep;
    return pack.stored != DType::float32 && calls_onednn ? panel_bytes_ : 0;
  }
  // Whether float32 rows need no staging, however far apart they lie.
  bool reads_in_place() const { return gemm_.backend == GemmBackend::float_microkernel; }
  void multiply_in_place(Rows<const float> x, Index rows, const char* packed, float* tile) const {
    gemm_.microkernel->multiply(x, rows, {DType::float32, packed}, tile);
  }
  // Writes the real values of an integer GEMM's tile.
  void dequantize(const Quantization& quantization, const std::int32_t* row_sums, Index panel,
                  const char* packed, const float* tile, Index rows, Index columns, Target out,
                  Index out_stride) const;

 private:
  DType computed() const { return gemm_.panel.computed; }
  Index packed_k() const { return gemm_.panel.k; }
  // Null if the panels' layout is plain.
  const Primitive* reorder() const { return gemm_.onednn ? gemm_.onednn->reorder() : nullptr; }
  // How many of the last rows go through our microkernel.
  Index microkernel_rows(Index rows) const;
  void fill(const Weight& weight, DType stored, char* pack) const;
  Index reorder_scratch_bytes() const;
  bool in_bytes() const { return computed() == DType::uint8; }
  Index groups() const { return static_cast<Index>(source_.group_order.size()); }
  // Calls body(first column in the source, first column in the panel, columns) for each group.
  void for_each_run(Index panel, const std::function<void(Index, Index, Index)>& body) const;

  bool quantizes() const {
    return source_.precision == DType::int8 && !is_integer() && !gemm_.blocks;
  }
  // The bytes of a quantised row, with the zeros that pad it but without its scale.
  Index k_bytes() const { return dot_row_bytes(computed(), k_); }
  Index scales_offset() const { return sums_offset_ + round_up(width() * 4, kCacheLine); }
  // Where a panel of a GEMM that widens says whether its own weights must be widened.
  Index widens_offset() const { return scales_offset(); }
  void stage_integers(Source from, Strides strides, Index rows, char* to, std::int32_t* sums) const;
  // [K, width] bytes become int8s where they lie. The panel `to` gets their sums, and the weights
  // too if it is for our microkernel.
  void pack_integers(std::int8_t* weights, char* to) const;
  void multiply_dot(const char* staged, Index rows, const char* packed, float* tile) const;
  void stage_bytes(Source from, Strides strides, Index rows, char* to) const;
  // [k_bytes, width] floats to `bytes`, and their sums and scales to the panel `to`.
  void quantize_panel(const float* weights, std::int8_t* bytes, char* to) const;
  // [K, width] bfloat16s to the layout of our microkernel.
  void pair_panel(const std::uint16_t* weights, char* to) const;
  void rescale(const char* staged, Index rows, const char* packed, float* tile) const;

  DType rows_dtype_;
  PanelSource source_;
  Index k_, n_;
  PanelGemm gemm_;
  Index sums_offset_, panel_bytes_;
  PackLayout pack_key_;
};

// What a matmul asks the selector, and the panels for its answer.
GemmProblem problem_of(const MatmulShape& shape);
Panels panels_of(const MatmulShape& shape, PanelGemm gemm);

}  // namespace kernelserve
