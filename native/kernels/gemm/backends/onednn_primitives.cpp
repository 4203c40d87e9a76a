#include "kernels/gemm/backends/onednn_primitives.h"

namespace kernelserve {
namespace {

bool is_brgemm(const dnnl::primitive_desc& descriptor) {
  return descriptor && std::string(descriptor.impl_info_str()).rfind("brg", 0) == 0;
}

}  // namespace

bool OneDnnGemm::prefers_inner_product() {
  static const bool prefers = [] {
    const auto square = dense_matrix(64, 64, DType::float32);
    const dnnl::memory::desc any({64, 64}, square.get_data_type(), dnnl::memory::format_tag::any);
    return !is_brgemm(dnnl::matmul::primitive_desc(cpu_engine(), square, square, square)) &&
           is_brgemm(dnnl::inner_product_forward::primitive_desc(
               cpu_engine(), dnnl::prop_kind::forward_inference, square, any, square));
  }();
  return prefers;
}

OneDnnGemm::OneDnnGemm(Kind wanted, const PanelShape& panel)
    : panel_(panel),
      layout_(shared<Layout>(key(wanted, 0), [&] { return choose_layout(wanted); })) {}

// oneDNN's choice for a full block of rows is imposed on the smaller blocks.
OneDnnGemm::Layout OneDnnGemm::choose_layout(Kind wanted) const {
  if (wanted == Kind::plain_matmul) return {wanted, dense_panel(wanted, false), nullptr};
  const auto chosen = describe(wanted, kMostRows, dense_panel(wanted, true));
  if (!is_brgemm(chosen) || !is_brgemm(describe(wanted, 1, chosen.weights_desc(0)))) {
    return choose_layout(Kind::plain_matmul);
  }
  const dnnl::reorder::primitive_desc reorder(cpu_engine(), dense_panel(wanted, false),
                                              cpu_engine(), chosen.weights_desc(0),
                                              own_scratchpad());
  return {wanted, chosen.weights_desc(0),
          std::make_unique<Primitive>(reorder, std::vector{DNNL_ARG_FROM, DNNL_ARG_TO})};
}

// inner_product sees the panel transposed.
dnnl::memory::desc OneDnnGemm::dense_panel(Kind kind, bool any) const {
  using Tag = dnnl::memory::format_tag;
  const auto type = onednn_type(panel_.panel_dtype());
  if (kind == Kind::inner_product) {
    return {{panel_.width, panel_.k}, type, any ? Tag::any : Tag::ba};
  }
  return {{panel_.k, panel_.width}, type, any ? Tag::any : Tag::ab};
}

dnnl::primitive_desc OneDnnGemm::describe(Kind kind, Index rows,
                                          const dnnl::memory::desc& weights) const {
  const auto left = dense_matrix(rows, panel_.k, panel_.computed);
  const auto tile = dense_matrix(rows, panel_.width,
                                 panel_.computed == DType::uint8 ? DType::int32 : DType::float32);
  if (kind == Kind::inner_product) {
    return dnnl::inner_product_forward::primitive_desc(
        cpu_engine(), dnnl::prop_kind::forward_inference, left, weights, tile, own_scratchpad());
  }
  return dnnl::matmul::primitive_desc(cpu_engine(), left, weights, tile, own_scratchpad());
}

SharedKey OneDnnGemm::key(Kind kind, Index rows) const {
  return {dnnl_matmul,
          static_cast<Index>(kind),
          static_cast<Index>(panel_.computed),
          panel_.k,
          panel_.width,
          rows};
}

void OneDnnGemm::add_block(Index rows) {
  const auto make = [&] {
    return Primitive(describe(kind(), rows, layout()),
                     {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  };
  primitives_.add(rows, shared<Primitive>(key(kind(), rows), make));
}

// Blocks are a multiple of 16 rows or fewer than 16, which makes 23 primitives for all counts.
void OneDnnGemm::support(Index rows) {
  const Index rest = rows % kMostRows;
  if (rows >= kMostRows) add_block(kMostRows);
  if (rest >= kRowStep) add_block(rest - rest % kRowStep);
  if (rest % kRowStep > 0) add_block(rest % kRowStep);
}

void OneDnnGemm::multiply(const char* x, Index rows, const char* panel, float* tile,
                          char* scratchpad, int worker) const {
  const Index row_bytes = panel_.k * item_size(panel_.computed);
  primitives_.cover(rows, [&](const Primitive& primitive, Index row) {
    primitive.run(worker, {x + row * row_bytes, panel, tile + row * panel_.width}, scratchpad);
  });
}

}  // namespace kernelserve
