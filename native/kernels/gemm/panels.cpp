// Runs the back end that was chosen for the panels.
#include "kernels/gemm/panels.h"

#include "kernels/gemm/backends/onednn_blas.h"

namespace kernelserve {

Panels::Panels(DType rows_dtype, PanelSource source, Index k, Index n, Index panel_width)
    : Panels(rows_dtype, source, k, n,
             *select_gemm({rows_dtype, source.dtype, source.precision, k, n, panel_width,
                           source.meets_few_rows})
                  .packed) {}

Panels::Panels(DType rows_dtype, PanelSource source, Index k, Index n, PanelGemm gemm)
    : rows_dtype_(rows_dtype), source_(std::move(source)), k_(k), n_(n), gemm_(std::move(gemm)) {
  const Index bytes = gemm_.blocks ? gemm_.blocks->panel_bytes()
                      : reorder()  ? gemm_.onednn->layout().get_size()
                                   : width() * packed_k() * item_size(computed());
  sums_offset_ = round_up(bytes, kCacheLine);
  panel_bytes_ = sums_offset_ + (in_bytes() + quantizes()) * round_up(width() * 4, kCacheLine);
  if (gemm_.widens) panel_bytes_ += kCacheLine;
  const Index kind = gemm_.onednn ? static_cast<Index>(gemm_.onednn->kind()) : 0;
  pack_key_ = {dnnl_matmul,
               static_cast<Index>(gemm_.backend),
               kind,
               static_cast<Index>(computed()),
               packed_k(),
               width(),
               n,
               source_.strides.row,
               source_.strides.column,
               source_.matrices,
               quantizes()};
  pack_key_.insert(pack_key_.end(), source_.group_order.begin(), source_.group_order.end());
  if (gemm_.blocks) {
    const BlockLayout& layout = gemm_.blocks->layout();
    pack_key_.insert(pack_key_.end(),
                     {layout.bits, layout.size, layout.zero_point_bytes, row_bytes()});
  }
}

GemmProblem problem_of(const MatmulShape& shape) {
  GemmProblem problem{shape.x.dtype, shape.y.dtype, shape.precision, shape.k, shape.n};
  problem.may_keep_pack = shape.y_may_be_resident && element_count(shape.y.batch) == 1;
  problem.blocks = shape.blocks;
  return problem;
}

Panels panels_of(const MatmulShape& shape, PanelGemm gemm) {
  const Strides strides = shape.y.transposed ? Strides{1, shape.k} : Strides{shape.n, 1};
  const PanelSource source{
      shape.y.dtype, strides, element_count(shape.y.batch), {0}, shape.precision};
  return {shape.x.dtype, source, shape.k, shape.n, std::move(gemm)};
}

// 16 rows are ours too, but not as the end of a longer run, which one primitive takes whole.
Index Panels::microkernel_rows(Index rows) const {
  if (!gemm_.microkernel) return 0;
  return reads_in_place() || rows == OneDnnGemm::kRowStep ? rows : rows % OneDnnGemm::kRowStep;
}

std::string Panels::name(Index rows) const {
  if (gemm_.blocks) return gemm_.blocks->name();
  if (gemm_.dot) return dot_gemm_name(computed());
  const Index own = microkernel_rows(rows);
  if (gemm_.microkernel && own == rows) return FloatGemm::kName;
  const bool has_primitives = gemm_.onednn && gemm_.onednn->primitives().count() > 0;
  const std::string onednn = has_primitives ? gemm_.onednn->primitives().name() : kGemmName;
  return own > 0 ? onednn + "+" + FloatGemm::kName : onednn;
}

void Panels::support(Index rows) {
  if (takes_any_rows()) return;
  gemm_.onednn->support(rows - microkernel_rows(rows));
}

void Panels::support_up_to(Index rows, Index exactly) {
  if (takes_any_rows()) return;
  for (Index block = 1; block <= std::min(rows, kMostRows); ++block) {
    const bool is_piece = block <= exactly || (block & (block - 1)) == 0;
    if (block % OneDnnGemm::kRowStep == 0 || (is_piece && !gemm_.microkernel)) {
      gemm_.onednn->add_block(block);
    }
  }
}

void Panels::multiply_dot(const char* staged, Index rows, const char* packed, float* tile) const {
  DotGemm dot = gemm_.dot;
  if (gemm_.widens && packed[widens_offset()]) {
    staged += packed_k();
  } else if (gemm_.widens) {
    dot = microkernels().bytes->unpaired;
  }
  dot({staged, row_bytes()}, rows, packed, k_bytes(), width(), tile);
}

void Panels::multiply(const char* staged, Index rows, const char* packed, float* tile,
                      char* scratchpad, int worker) const {
  if (gemm_.blocks) {
    gemm_.blocks->multiply(staged, rows, packed, tile);
  } else if (gemm_.backend == GemmBackend::dot_microkernel) {
    multiply_dot(staged, rows, packed, tile);
  } else if (gemm_.backend == GemmBackend::onednn_blas) {
    integer_gemm(staged, packed, rows, packed_k(), width(), tile);
  } else {
    const Index own = microkernel_rows(rows), first = rows - own;
    gemm_.onednn->multiply(staged, first, packed, tile, scratchpad, worker);
    if (own > 0) {
      const auto* x = reinterpret_cast<const float*>(staged) + first * k_;
      multiply_in_place({x, k_}, own, packed, tile + first * width());
    }
  }
  if (quantizes()) rescale(staged, rows, packed, tile);
}

void Panels::multiply(const char* staged, Index rows, Source panel, float* tile, char* scratchpad,
                      int worker) const {
  const char* packed = static_cast<const char*>(panel.data);
  if (panel.dtype != DType::float32 && microkernel_rows(rows) == rows) {
    return gemm_.microkernel->multiply({reinterpret_cast<const float*>(staged), k_}, rows, panel,
                                       tile);
  }
  if (panel.dtype != DType::float32) {
    microkernels().convert(panel, {DType::float32, scratchpad}, panel_bytes_ / sizeof(float));
    packed = std::exchange(scratchpad, scratchpad + panel_bytes_);
  }
  multiply(staged, rows, packed, tile, scratchpad, worker);
}

void Panels::read_column(const Pack& pack, Index column, float* out) const {
  const Source panel = pack.panel(column / width());
  if (gemm_.microkernel) return gemm_.microkernel->read_column(panel, column % width(), out);
  gemm_.blocks->read_column(static_cast<const char*>(panel.data), column % width(), out);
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
  microkernels().dequantize_tile(
      {row_sums, reinterpret_cast<const std::int32_t*>(packed + sums_offset_),
       &quantization.scales[panel * width()],
       row_sums ? &quantization.y_zero_points[panel * width()] : nullptr, quantization.x_zero_point,
       static_cast<double>(k_)},
      {tile, width()}, out, out_stride, rows, columns);
}

}  // namespace kernelserve
