// The product that matmul and the LSTM are built on.
//
// The right-hand matrix is packed into narrow panels of columns, and a oneDNN primitive multiplies
// a block of rows by one panel into a small dense tile. The packed layout and the primitives do not
// depend on the number of rows, so every plan shares one pack and a handful of primitives.
#pragma once

#include <functional>
#include <map>

#include "core/kernel.h"
#include "core/onednn.h"
#include "kernels/matrix.h"
#include "loops/byte_loops.h"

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

// With AVX-512, our float32 loop outruns oneDNN for any number of rows, since it fetches the next
// weights while it multiplies.
bool loop_takes_all_rows();

class Panels {
 public:
  static constexpr Index kMostRows = 128;  // of one primitive

  // `rows_dtype` is the left-hand matrix's. Give a `width` to line up with another product's
  // panels.
  Panels(DType rows_dtype, PanelSource source, Index depth, Index columns, Index width = 0);

  // Builds the primitives that multiply() needs for exactly this many rows.
  void support(Index rows);
  // Builds enough for any number up to `rows`, and all those up to `exactly` in a single call.
  void support_up_to(Index rows, Index exactly);

  Index count() const { return count_; }
  Index width() const { return width_; }
  // Whether the operands are given as integers.
  bool is_integer() const { return rows_dtype_ == DType::uint8 || rows_dtype_ == DType::int8; }
  // Of what multiplies this many rows.
  std::string name(Index rows) const;
  Index held_bytes() const { return primitives_.size() * Primitive::kHeldBytes; }

  // The left-hand side must first be staged, unless it is dense, of this dtype and needs no
  // padding.
  bool takes_as_is(DType dtype) const {
    return !in_bytes() && dtype == computed_ && packed_depth_ == depth_;
  }
  Index row_bytes() const { return packed_depth_ * item_size(computed_); }
  // `sums` gets each row's sum if the product is an integer one and it is not null.
  void stage(Source from, Strides strides, Index rows, char* to, std::int32_t* sums) const;

  // Products with equal keys read one tensor through the same pack, and stage rows alike.
  const PackLayout& pack_key() const { return pack_key_; }
  Index panel_bytes() const { return panel_bytes_; }
  Index pack_bytes() const { return source_.matrices * count_ * panel_bytes_; }
  Index pack_scratch_bytes() const;
  // Packs one panel. Panels are numbered on from one matrix to the next.
  void pack(const char* data, Index panel, char* to, char* scratch, int worker) const;
  std::shared_ptr<Block> pack_all(const char* data) const;
  // The pack kept for a resident tensor; null if it is not one, or is too large.
  std::shared_ptr<Block> resident_pack(const Buffer& buffer) const;

  // One value for each column, laid out as the panels are and padded with zeros.
  std::vector<float> arrange(const float* values, bool repeated) const;
  Quantization quantization(float x_scale, float x_zero_point, const Buffer* y_scale,
                            const Buffer* y_zero_point) const;

  Index scratchpad_bytes() const { return scratchpad_bytes_; }
  // tile[rows, width] = staged rows * packed panel. It holds int32 for an integer product.
  void multiply(const char* staged, Index rows, const char* packed, float* tile, char* scratchpad,
                int worker) const;
  // Whether float32 rows need no staging, however far apart they lie.
  bool reads_in_place() const { return rows_for_loop(kMostRows) > 0; }
  void multiply_in_place(Rows<const float> x, Index rows, const char* packed, float* tile) const;
  // Writes the real values of an integer product's tile.
  void dequantize(const Quantization& quantization, const std::int32_t* row_sums, Index panel,
                  const char* packed, const float* tile, Index rows, Index columns, Target out,
                  Index out_stride) const;

 private:
  enum class Method { plain_matmul, packed_matmul, inner_product, integer_gemm, dot_loop };

  void try_blocked_layout(Method method);
  void find_strips();
  dnnl::primitive_desc describe(Method method, Index rows, const dnnl::memory::desc& weights) const;
  dnnl::memory::desc panel_layout(Method method, bool any) const;
  std::vector<Index> key(Index rows) const;
  // How many of the last rows go through our loop.
  Index rows_for_loop(Index rows) const;
  void add_primitive(Index rows);
  void fill(const char* data, char* pack) const;
  Index reorder_scratch_bytes() const;
  void multiply_staged(const char* staged, Index rows, const char* packed, float* tile,
                       char* scratchpad, int worker) const;
  bool in_bytes() const { return computed_ == DType::uint8; }
  DType panel_dtype() const { return in_bytes() ? DType::int8 : computed_; }
  Index groups() const { return static_cast<Index>(source_.group_order.size()); }
  // Calls body(first column in the source, first column in the panel, columns) for each group.
  void for_each_run(Index panel, const std::function<void(Index, Index, Index)>& body) const;

  bool quantizes() const { return source_.precision == DType::int8 && !is_integer(); }
  // Our loop for rounded factors. Null where oneDNN is to multiply them.
  DotProduct find_dot_loop() const;
  // Of a rounded row, with the zeros that pad it but without its scale.
  Index byte_depth() const;
  Index scales_offset() const { return sums_offset_ + round_up(width_ * 4, kCacheLine); }
  void stage_bytes(Source from, Strides strides, Index rows, char* to) const;
  // [byte_depth, width] floats to `bytes`, and their sums and scales to the panel `to`.
  void quantize_panel(const float* weights, std::int8_t* bytes, char* to) const;
  // [depth, width] bfloat16s to the layout of our loop.
  void pair_panel(const std::uint16_t* weights, char* to) const;
  void rescale(const char* staged, Index rows, const char* packed, float* tile) const;

  DType rows_dtype_, computed_;
  PanelSource source_;
  Index depth_, columns_, count_, width_;
  Index spacing_, packed_depth_;  // of the elements along the depth, and with all the zeros
  Method method_;
  DotProduct dot_loop_ = nullptr;
  dnnl::memory::desc layout_;
  // If the panel is made of row-major strips this wide, a few rows go through a loop of ours.
  // With AVX-512 they all do.
  Index strip_ = 0, strip_stride_ = 0;
  Index sums_offset_, panel_bytes_, scratchpad_bytes_ = 0;
  PrimitivePtr reorder_;                                      // null if the layout is plain
  std::map<Index, PrimitivePtr, std::greater<>> primitives_;  // by rows
  PackLayout pack_key_;
};

}  // namespace kernelserve
