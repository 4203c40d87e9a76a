// oneDNN's matmul or inner_product primitive, on a block of rows and one packed panel.
#pragma once

#include "core/onednn.h"

namespace kernelserve {

// A packed panel is [k, width]. With uint8 rows it holds int8, and the sums are int32.
struct PanelShape {
  DType computed;
  Index k, width;

  DType panel_dtype() const { return computed == DType::uint8 ? DType::int8 : computed; }
};

class OneDnnGemm {
 public:
  static constexpr Index kMostRows = 128;  // of one primitive
  static constexpr Index kRowStep = 16;    // between the larger primitives
  // The first reads a row-major panel, and the others one in a blocked layout of oneDNN's choice.
  enum class Kind { plain_matmul, blocked_matmul, inner_product };

  // oneDNN 3.2 has a fast float32 kernel for AVX2 only in inner_product.
  static bool prefers_inner_product();

  // Falls back to plain_matmul if oneDNN has no BRGEMM kernel for the kind that is `wanted`.
  OneDnnGemm(Kind wanted, const PanelShape& panel);

  Kind kind() const { return layout_->kind; }
  bool is_blocked() const { return reorder() != nullptr; }
  const dnnl::memory::desc& layout() const { return layout_->desc; }
  // From a row-major panel to the layout; null if that is plain.
  const Primitive* reorder() const { return layout_->reorder.get(); }
  const RowPrimitives& primitives() const { return primitives_; }

  // Builds the primitive for a block of exactly this many rows.
  void add_block(Index rows);
  // Builds those that multiply() needs for this many.
  void support(Index rows);
  void multiply(const char* x, Index rows, const char* panel, float* tile, char* scratchpad,
                int worker) const;

 private:
  struct Layout {
    Kind kind;
    dnnl::memory::desc desc;
    std::unique_ptr<Primitive> reorder;
  };

  Layout choose_layout(Kind wanted) const;
  dnnl::memory::desc dense_panel(Kind kind, bool any) const;
  dnnl::primitive_desc describe(Kind kind, Index rows, const dnnl::memory::desc& weights) const;
  SharedKey key(Kind kind, Index rows) const;

  PanelShape panel_;
  std::shared_ptr<const Layout> layout_;
  RowPrimitives primitives_;
};

}  // namespace kernelserve
