// LayerNorm: oneDNN's primitive on blocks of rows, and our microkernels for the gradient and for
// rows that are wide or nearly constant.

#include "core/onednn.h"
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"

namespace kernelserve {
namespace {

// Blocks this large hide the cost of calling a primitive, and are widened within the L2 cache.
constexpr Index kBlockElements = 16384;
constexpr Index kRowStep = 8;

// One row by our microkernel. `out` has no data if it is not wanted.
Moments normalize_row(const Arguments& arguments, Source x, Target out, Index row, Index columns,
                      float epsilon, float* scratch) {
  const Index at = row * columns;
  float* result = out.data ? floats_for(out + at, scratch) : scratch;
  const Moments moments =
      microkernels().layer_norm(as_floats(x + at, columns, scratch), arguments.floats_or_null(1),
                                arguments.floats_or_null(2), result, columns, epsilon);
  if (out.data) store_floats(result, out + at, columns);
  return moments;
}

class LayerNorm final : public Kernel {
 public:
  LayerNorm(Index rows, Index columns, DType dtype, DType out, bool has_scale, bool has_bias,
            float epsilon)
      : rows_(rows),
        columns_(columns),
        block_rows_(ceil_div(kBlockElements, columns)),
        dtype_(dtype),
        out_(out),
        epsilon_(epsilon) {
    if (has_scale) flags_ |= dnnl::normalization_flags::use_scale;
    if (has_bias) flags_ |= dnnl::normalization_flags::use_shift;
    const bool native = dtype == DType::bfloat16 && out == dtype && has_native_bfloat16() &&
                        is_optimized(describe(block_rows_, dtype));
    computed_ = native ? dtype : DType::float32;
    // The rows past the last whole block take two calls, so that long inputs share a few
    // primitives. A short input takes one, since a call costs as much as ten rows do.
    const Index rest = rows % block_rows_, odd = rows < block_rows_ ? 0 : rest % kRowStep;
    for (const Index piece : {rows < block_rows_ ? 0 : block_rows_, rest - odd, odd}) {
      if (piece > 0) primitives_.add(piece, primitive(piece));
    }
  }

  const char* run(Arguments& arguments) const override {
    const Source x = arguments[0].source(dtype_);
    const float *scale = arguments.floats_or_null(1), *bias = arguments.floats_or_null(2);
    const Target out = arguments.allocate(0, out_, rows_ * columns_);
    const Target mean = arguments.allocate(1, DType::float32, rows_);
    const Target variance = arguments.allocate(2, DType::float32, rows_);
    const Index block = std::min(rows_, block_rows_) * columns_;
    const Scratch scratches(block * sizeof(float)), statistics(2 * block_rows_ * sizeof(float));
    const Scratch scratchpads(primitives_.scratchpad_bytes());

    const auto normalize = [&](Index row, int worker) {
      const Index rows = std::min(block_rows_, rows_ - row), at = row * columns_;
      const Target scratch{computed_, scratches.of(worker)};
      if (dtype_ != computed_) microkernels().convert(x + at, scratch, rows * columns_);
      const Source from = dtype_ == computed_ ? x + at : scratch;
      const Target to = out.data && out_ == computed_ ? out + at : scratch;
      float* unwanted = statistics.of<float>(worker);
      float* means = mean.data ? static_cast<float*>(mean.data) + row : unwanted;
      float* variances =
          variance.data ? static_cast<float*>(variance.data) + row : unwanted + block_rows_;
      primitives_.cover(rows, [&](const Primitive& piece, Index first) {
        piece.run(worker,
                  {(from + first * columns_).data, (to + first * columns_).data, means + first,
                   variances + first, scale, bias},
                  scratchpads.of(worker));
      });
      if (out.data && out_ != computed_) microkernels().convert(to, out + at, rows * columns_);

      for (Index each = 0; each < rows; ++each) {
        if (!Moments{means[each], variances[each]}.is_doubtful()) continue;
        const Moments moments = normalize_row(arguments, x, out, row + each, columns_, epsilon_,
                                              scratches.of<float>(worker));
        means[each] = moments.mean;
        variances[each] = moments.variance;
      }
    };
    parallel_for(ceil_div(rows_, block_rows_), 2 * block * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for (Index each = begin; each < end; ++each)
                     normalize(each * block_rows_, worker);
                 });
    return primitives_.name().c_str();
  }

  Index held_bytes() const override {
    return primitives_.count() * (Primitive::kHeldBytes + 10 * columns_);
  }

 private:
  dnnl::layer_normalization_forward::primitive_desc describe(Index rows, DType dtype) const {
    const auto data = dense_matrix(rows, columns_, dtype);
    const dnnl::memory::desc statistics({rows}, onednn_type(DType::float32),
                                        dnnl::memory::format_tag::a);
    return {cpu_engine(), dnnl::prop_kind::forward_training,
            data,         data,
            statistics,   epsilon_,
            flags_,       own_scratchpad(),
            true};
  }

  PrimitivePtr primitive(Index rows) const {
    const SharedKey key{dnnl_layer_normalization,
                        rows,
                        columns_,
                        static_cast<Index>(computed_),
                        static_cast<Index>(flags_),
                        __builtin_bit_cast(std::int32_t, epsilon_)};
    return shared<Primitive>(key, [&] {
      return Primitive(describe(rows, computed_),
                       {DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE,
                        DNNL_ARG_SCALE, DNNL_ARG_SHIFT});
    });
  }

  Index rows_, columns_, block_rows_;
  DType dtype_, out_, computed_;
  float epsilon_;
  dnnl::normalization_flags flags_ = dnnl::normalization_flags::none;
  RowPrimitives primitives_;
};

KernelPtr make_wide_layer_norm(Index rows, Index columns, DType dtype, DType out_dtype,
                               float epsilon) {
  return function_kernel("kernelserve:layer_norm", [=](Arguments& arguments) {
    const Target out = arguments.allocate(0, out_dtype, rows * columns);
    const Target mean = arguments.allocate(1, DType::float32, rows);
    const Target variance = arguments.allocate(2, DType::float32, rows);
    const Scratch scratches(columns * sizeof(float));
    parallel_for(rows, 2 * columns * kCostPerElement, [&](Index begin, Index end, int worker) {
      for (Index row = begin; row < end; ++row) {
        const Moments moments = normalize_row(arguments, arguments[0].source(dtype), out, row,
                                              columns, epsilon, scratches.of<float>(worker));
        if (mean.data) store_floats(&moments.mean, mean + row, 1);
        if (variance.data) store_floats(&moments.variance, variance + row, 1);
      }
    });
  });
}

}  // namespace

KernelPtr make_layer_norm(Index rows, Index columns, DType dtype, DType out, bool has_scale,
                          bool has_bias, float epsilon) {
  // oneDNN generates code for every element of a row: 0.1 s and 10 MB for a million.
  if (columns > kBlockElements) return make_wide_layer_norm(rows, columns, dtype, out, epsilon);
  const SingleThreaded single_threaded;
  return std::make_shared<LayerNorm>(rows, columns, dtype, out, has_scale, has_bias, epsilon);
}

// Each part of the rows keeps its own sums for scale and bias, so that threads cannot reorder them.
KernelPtr make_layer_norm_grad(Index rows, Index columns, DType dtype, DType grad_out, DType out,
                               float epsilon) {
  const Index part_rows = std::max<Index>(16, ceil_div(rows, 256));
  const Index parts = ceil_div(rows, part_rows);
  return function_kernel("kernelserve:layer_norm_grad", [=](Arguments& arguments) {
    const Target grad_x = arguments.allocate(0, out, rows * columns);
    const Block partial(parts * 2 * columns * sizeof(float)), totals(2 * columns * sizeof(float));
    const Scratch scratches(3 * columns * sizeof(float));

    const auto differentiate = [&](Index part, float* scratch) {
      float* sums = partial.data<float>() + part * 2 * columns;
      std::fill_n(sums, 2 * columns, 0.0f);
      for (Index row = part * part_rows; row < std::min(rows, (part + 1) * part_rows); ++row) {
        const Index at = row * columns;
        float* result = grad_x.data ? floats_for(grad_x + at, scratch) : scratch;
        microkernels().layer_norm_grad(
            {as_floats(arguments[0].source(dtype) + at, columns, scratch + columns),
             as_floats(arguments[1].source(grad_out) + at, columns, scratch + 2 * columns),
             arguments[2].as<float>(), result, sums, sums + columns},
            columns, epsilon);
        if (grad_x.data) store_floats(result, grad_x + at, columns);
      }
    };
    parallel_for(parts, 4 * part_rows * columns * kCostPerElement,
                 [&](Index begin, Index end, int worker) {
                   for (Index part = begin; part < end; ++part) {
                     differentiate(part, scratches.of<float>(worker));
                   }
                 });

    microkernels().sum_rows(partial.data<float>(), parts, 2 * columns, totals.data<float>());
    for (const int output : {1, 2}) {
      const Target sums = arguments.allocate(output, DType::float32, columns);
      if (sums.data) store_floats(totals.data<float>() + (output - 1) * columns, sums, columns);
    }
  });
}

}  // namespace kernelserve
