// The shape of the panels, and the primitives that multiply by them.
#include "kernels/panels.h"

#include <string_view>

#include "core/threads.h"

namespace kernelserve {
namespace {

constexpr Index kVector = 16;   // floats; narrower panels are not worth a blocked layout
constexpr Index kRowStep = 16;  // between the larger primitives

bool is_brgemm(const dnnl::primitive_desc& descriptor) {
  return descriptor && std::string(descriptor.impl_info_str()).rfind("brg", 0) == 0;
}

// oneDNN 3.2 has a fast AVX2 kernel only in inner_product.
bool prefers_inner_product() {
  static const bool prefers = [] {
    const auto square = dense_matrix(64, 64, DType::float32);
    const dnnl::memory::desc any({64, 64}, square.get_data_type(), dnnl::memory::format_tag::any);
    return !is_brgemm(dnnl::matmul::primitive_desc(cpu_engine(), square, square, square)) &&
           is_brgemm(dnnl::inner_product_forward::primitive_desc(
               cpu_engine(), dnnl::prop_kind::forward_inference, square, any, square));
  }();
  return prefers;
}

// How many elements of a row one instruction takes: 4 bytes, or 64 with AMX. oneDNN may read a last
// group past the end of the row, where another caller's NaN would survive being multiplied by zero.
Index depth_step(DType computed) {
  return computed == DType::float32 ? 1 : (has_amx() ? 64 : 4) / item_size(computed);
}

}  // namespace

bool loop_takes_all_rows() {
  static const bool takes_all = std::string_view(loops().name) == "avx512";
  return takes_all;
}

Panels::Panels(DType rows_dtype, PanelSource source, Index depth, Index columns, Index width)
    : rows_dtype_(rows_dtype), source_(std::move(source)), depth_(depth), columns_(columns) {
  const bool both_bfloat16 = source_.precision == DType::bfloat16 ||
                             (rows_dtype == DType::bfloat16 && source_.dtype == DType::bfloat16);
  computed_ = is_integer() || quantizes()              ? DType::uint8
              : both_bfloat16 && has_native_bfloat16() ? DType::bfloat16
                                                       : DType::float32;
  // Without VNNI, neighbouring products are first added in 16 bits, where they can saturate.
  // A zero after every element leaves each product alone in its pair.
  spacing_ = is_integer() && !has_vnni() ? 2 : 1;

  // Four AVX-512 vectors fill that kernel's registers; the AVX2 kernel works in blocks of 24.
  const bool inner_product = computed_ == DType::float32 && prefers_inner_product();
  count_ = ceil_div(columns, width > 0 ? width : inner_product ? 96 : 64);
  const Index even = columns < kVector ? columns : round_up(ceil_div(columns, count_), kVector);
  width_ = width > 0 ? width : even;
  dot_loop_ = find_dot_loop();
  const Index filled = quantizes() ? byte_depth() + Index{sizeof(RowScale)}
                       : dot_loop_ ? byte_depth() / item_size(computed_)
                                   : spacing_ * depth;
  packed_depth_ = round_up(filled, depth_step(computed_));
  if (columns >= kVector && !dot_loop_ && (inner_product || computed_ != DType::float32)) {
    try_blocked_layout(inner_product ? Method::inner_product : Method::packed_matmul);
  }
  if (!reorder_) {
    // oneDNN's other integer primitives pass their sums through a float, which loses digits.
    method_ = in_bytes() ? Method::integer_gemm : Method::plain_matmul;
    if (dot_loop_) method_ = Method::dot_loop;
    layout_ = panel_layout(method_, false);
  }
  if (computed_ == DType::float32 && columns >= kVector) find_strips();

  sums_offset_ = round_up(layout_.get_size(), kCacheLine);
  panel_bytes_ = sums_offset_ + (in_bytes() + quantizes()) * round_up(width_ * 4, kCacheLine);
  pack_key_ = key(0);
  pack_key_.insert(pack_key_.end(), {columns, source_.strides.row, source_.strides.column,
                                     source_.matrices, quantizes()});
  pack_key_.insert(pack_key_.end(), source_.group_order.begin(), source_.group_order.end());
}

// oneDNN's choice for a full block of rows is imposed on the smaller blocks.
void Panels::try_blocked_layout(Method method) {
  const auto chosen = describe(method, kMostRows, panel_layout(method, true));
  if (!is_brgemm(chosen) || !is_brgemm(describe(method, 1, chosen.weights_desc(0)))) return;
  method_ = method;
  layout_ = chosen.weights_desc(0);
  reorder_ = Primitive::shared(key(0), [&] {
    return Primitive(dnnl::reorder::primitive_desc(cpu_engine(), panel_layout(method_, false),
                                                   cpu_engine(), layout_, own_scratchpad()),
                     {DNNL_ARG_FROM, DNNL_ARG_TO});
  });
}

// A plain panel is one strip, and inner_product's layout is several.
void Panels::find_strips() {
  const dnnl::memory::dims blocks = layout_.get_inner_blks(), strides = layout_.get_strides();
  if (method_ == Method::plain_matmul) {
    strip_ = width_;
  } else if (layout_.get_inner_idxs() == dnnl::memory::dims{1, 0} &&
             strides[1] == blocks[0] * blocks[1]) {
    strip_ = blocks[1];
    strip_stride_ = strides[0];
  }
}

// 16 rows are ours too, but not as the end of a longer run, which one primitive takes whole.
Index Panels::rows_for_loop(Index rows) const {
  return strip_ == 0 ? 0 : loop_takes_all_rows() || rows == kRowStep ? rows : rows % kRowStep;
}

std::string Panels::name(Index rows) const {
  if (dot_loop_) return quantizes() ? "kernelserve:int8_product" : "kernelserve:bfloat16_product";
  const std::string loop = "kernelserve:row_product";
  const Index own = rows_for_loop(rows);
  if (own == rows && strip_ > 0) return loop;
  const std::string onednn = primitives_.empty() ? kGemmName : primitives_.begin()->second->name();
  return own > 0 ? onednn + "+" + loop : onednn;
}

// A dense [depth, width] panel, which inner_product sees transposed.
dnnl::memory::desc Panels::panel_layout(Method method, bool any) const {
  using Tag = dnnl::memory::format_tag;
  const auto type = onednn_type(panel_dtype());
  if (method == Method::inner_product) {
    return {{width_, packed_depth_}, type, any ? Tag::any : Tag::ba};
  }
  return {{packed_depth_, width_}, type, any ? Tag::any : Tag::ab};
}

dnnl::primitive_desc Panels::describe(Method method, Index rows,
                                      const dnnl::memory::desc& weights) const {
  const auto left = dense_matrix(rows, packed_depth_, computed_);
  const auto tile = dense_matrix(rows, width_, in_bytes() ? DType::int32 : DType::float32);
  if (method == Method::inner_product) {
    return dnnl::inner_product_forward::primitive_desc(
        cpu_engine(), dnnl::prop_kind::forward_inference, left, weights, tile, own_scratchpad());
  }
  return dnnl::matmul::primitive_desc(cpu_engine(), left, weights, tile, own_scratchpad());
}

std::vector<Index> Panels::key(Index rows) const {
  return {DNNL_ARG_WEIGHTS,
          static_cast<Index>(method_),
          static_cast<Index>(computed_),
          packed_depth_,
          width_,
          rows};
}

void Panels::add_primitive(Index rows) {
  if (method_ == Method::integer_gemm || dot_loop_) return;
  const PrimitivePtr primitive = Primitive::shared(key(rows), [&] {
    return Primitive(describe(method_, rows, layout_),
                     {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
  });
  scratchpad_bytes_ = std::max(scratchpad_bytes_, primitive->scratchpad_bytes());
  primitives_[rows] = primitive;
}

// Blocks are a multiple of 16 rows or fewer than 16, which makes 23 primitives for all counts.
void Panels::support(Index rows) {
  rows -= rows_for_loop(rows);
  const Index rest = rows % kMostRows;
  if (rows >= kMostRows) add_primitive(kMostRows);
  if (rest >= kRowStep) add_primitive(rest - rest % kRowStep);
  if (rest % kRowStep > 0) add_primitive(rest % kRowStep);
}

void Panels::support_up_to(Index rows, Index exactly) {
  if (reads_in_place()) return;
  for (Index block = 1; block <= std::min(rows, kMostRows); ++block) {
    const bool is_piece = block <= exactly || (block & (block - 1)) == 0;
    if (block % kRowStep == 0 || (is_piece && strip_ == 0)) add_primitive(block);
  }
}

void Panels::multiply(const char* staged, Index rows, const char* packed, float* tile,
                      char* scratchpad, int worker) const {
  multiply_staged(staged, rows, packed, tile, scratchpad, worker);
  if (quantizes()) rescale(staged, rows, packed, tile);
}

void Panels::multiply_staged(const char* staged, Index rows, const char* packed, float* tile,
                             char* scratchpad, int worker) const {
  if (dot_loop_) return dot_loop_({staged, row_bytes()}, rows, packed, byte_depth(), width_, tile);
  if (method_ == Method::integer_gemm) {
    const std::int32_t no_offset = 0;
    dnnl::error::wrap_c_api(
        dnnl_gemm_u8s8s32('N', 'N', 'F', rows, width_, packed_depth_, 1,
                          reinterpret_cast<const std::uint8_t*>(staged), packed_depth_, 0,
                          reinterpret_cast<const std::int8_t*>(packed), width_, 0, 0,
                          reinterpret_cast<std::int32_t*>(tile), width_, &no_offset),
        "oneDNN could not run an integer gemm");
    return;
  }
  const Index own = rows_for_loop(rows);
  rows -= own;
  while (rows > 0) {
    const auto& [block, primitive] = *primitives_.lower_bound(rows);
    primitive->run(worker, {staged, packed, tile}, scratchpad);
    staged += block * row_bytes();
    tile += block * width_;
    rows -= block;
  }
  if (own > 0)
    multiply_in_place({reinterpret_cast<const float*>(staged), depth_}, own, packed, tile);
}

void Panels::multiply_in_place(Rows<const float> x, Index rows, const char* packed,
                               float* tile) const {
  const auto* weights = reinterpret_cast<const float*>(packed);
  for (Index at = 0; at < width_; at += strip_, weights += strip_stride_) {
    loops().row_product(x, rows, {weights, strip_}, depth_, std::min(strip_, width_ - at),
                        {tile + at, width_});
  }
}

Quantization Panels::quantization(float x_scale, float x_zero_point, const Buffer* y_scale,
                                  const Buffer* y_zero_point) const {
  if (!is_integer()) return {};
  const auto for_columns = [&](const Buffer* given, float absent) {
    return given ? arrange(given->as<float>(), given->count<float>() == 1) : arrange(&absent, true);
  };
  // stage() moves signed rows up by 128, and pack() moves unsigned columns down.
  Quantization result{
      x_zero_point + (rows_dtype_ == DType::int8 ? 128.0 : 0.0), for_columns(y_scale, 1), {}};
  for (float& scale : result.scales) scale *= x_scale;
  const float shift = source_.dtype == DType::uint8 ? 128 : 0;
  if (!y_zero_point && shift == 0) return result;
  std::vector<float> zeros = for_columns(y_zero_point, 0);
  for (float& zero : zeros) zero -= shift;
  if (std::any_of(zeros.begin(), zeros.end(), [](float zero) { return zero != 0; })) {
    result.y_zero_points = std::move(zeros);
  }
  return result;
}

void Panels::dequantize(const Quantization& quantization, const std::int32_t* row_sums, Index panel,
                        const char* packed, const float* tile, Index rows, Index columns,
                        Target out, Index out_stride) const {
  loops().dequantize_tile({row_sums, reinterpret_cast<const std::int32_t*>(packed + sums_offset_),
                           &quantization.scales[panel * width_],
                           row_sums ? &quantization.y_zero_points[panel * width_] : nullptr,
                           quantization.x_zero_point, static_cast<double>(depth_)},
                          {tile, width_}, out, out_stride, rows, columns);
}

}  // namespace kernelserve
