#include "kernels/gemm/select.h"

#include <string_view>

namespace kernelserve {
namespace {

using Kind = OneDnnGemm::Kind;

// Up to this many elements y stays in the L2 cache, and packing it for one use gains nothing.
constexpr Index kSmallMatrix = 32 * 1024;
// So few rows do not repay packing a y of any size.
constexpr Index kFewRows = 2;
// So few multiplications take less time than a call to oneDNN, which adds up over many matrices.
constexpr Index kTinyGemm = 256, kManyMatrices = 16;
constexpr Index kVector = 16;  // floats; narrower panels are not worth a blocked layout

bool is_integer(const GemmProblem& problem) {
  return problem.x == DType::uint8 || problem.x == DType::int8;
}

// bfloat16 is widened to float32 where the CPU has no instructions for it.
DType computed_dtype(const GemmProblem& problem) {
  if (is_integer(problem) || problem.precision == DType::int8) return DType::uint8;
  const bool both_bfloat16 = problem.precision == DType::bfloat16 ||
                             (problem.x == DType::bfloat16 && problem.y == DType::bfloat16);
  return both_bfloat16 && has_native_bfloat16() ? DType::bfloat16 : DType::float32;
}

// How many elements of a row one instruction takes: 4 bytes, or 64 with AMX. oneDNN may read a last
// group past the end of the row, where another caller's NaN would survive being multiplied by zero.
Index k_step(DType computed) {
  return computed == DType::float32 ? 1 : (has_amx() ? 64 : 4) / item_size(computed);
}

std::optional<GemmBackend> select_unpacked(const GemmProblem& problem) {
  const bool is_float32 = problem.x == DType::float32 && problem.y == DType::float32 &&
                          problem.precision == DType::float32;
  if (!problem.m || !is_float32) return std::nullopt;
  const Index m = *problem.m, size = problem.k * problem.n;
  if (size > kSmallMatrix && m > kFewRows) return std::nullopt;
  const bool is_tiny = problem.batches > kManyMatrices && m * size <= kTinyGemm;
  return is_tiny && !only_onednn() ? GemmBackend::tiny : GemmBackend::onednn_blas;
}

// It does not see M, so a weight has one pack for every number of rows.
PanelGemm select_packed(const GemmProblem& problem) {
  if (problem.blocks) {
    const PanelShape panel{DType::float32, problem.k, BlockedGemm::kWidth};
    PanelGemm gemm{GemmBackend::block_microkernel, panel, ceil_div(problem.n, panel.width)};
    gemm.blocks.emplace(*problem.blocks, problem.precision, problem.k, problem.n);
    return gemm;
  }
  const DType computed = computed_dtype(problem);
  const bool is_float32 = computed == DType::float32, is_wide = problem.n >= kVector;
  const bool inner_product = is_float32 && OneDnnGemm::prefers_inner_product();

  // Four AVX-512 vectors fill that kernel's registers; the AVX2 kernel works in blocks of 24.
  Index width = problem.width;
  const Index count = ceil_div(problem.n, width > 0 ? width : inner_product ? 96 : 64);
  // Without VNNI, oneDNN adds neighbouring products in 16 bits, where they can saturate. So
  // integers of any shape go to our microkernel.
  const bool widens = is_integer(problem) && !has_vnni();
  if (width == 0)
    width = is_wide || widens ? round_up(ceil_div(problem.n, count), kVector) : problem.n;

  // AMX outruns the dot-product microkernels, but only on many rows.
  const bool is_rounded =
      !is_float32 && !is_integer(problem) && problem.precision != DType::float32;
  const bool suits_dot = width % ByteLayout::kStrip == 0 && !only_onednn();
  DotGemm dot = nullptr;
  if (is_rounded && suits_dot && (!has_amx() || problem.meets_few_rows)) {
    dot = find_dot_gemm(computed);
  } else if (widens || (is_integer(problem) && suits_dot && !has_amx())) {
    dot = find_exact_dot_gemm();
  }

  const Index row_bytes = dot_row_bytes(computed, problem.k);
  const Index filled = is_rounded && computed == DType::uint8 ? row_bytes + Index{sizeof(RowScale)}
                       : dot                                  ? row_bytes / item_size(computed)
                                                              : problem.k;
  const PanelShape panel{computed, round_up(filled, k_step(computed)), width};

  PanelGemm gemm{GemmBackend::onednn_primitives, panel, count};
  if (dot) {
    gemm.backend = GemmBackend::dot_microkernel;
    gemm.dot = dot;
    gemm.widens = widens;
    return gemm;
  }
  const Kind kind = is_wide && inner_product ? Kind::inner_product
                    : is_wide && !is_float32 ? Kind::blocked_matmul
                                             : Kind::plain_matmul;
  gemm.onednn.emplace(kind, panel);
  // oneDNN's other integer primitives pass their sums through a float, which loses digits.
  if (computed == DType::uint8 && !gemm.onednn->is_blocked())
    gemm.backend = GemmBackend::onednn_blas;
  if (is_float32 && is_wide && !only_onednn()) {
    gemm.microkernel = FloatGemm::reading(*gemm.onednn, panel);
    if (gemm.microkernel && microkernel_takes_all_rows()) {
      gemm.backend = GemmBackend::float_microkernel;
    }
  }
  return gemm;
}

}  // namespace

bool microkernel_takes_all_rows() {
  static const bool takes_all = std::string_view(microkernels().name) == "avx512" && !only_onednn();
  return takes_all;
}

GemmChoice select_gemm(const GemmProblem& problem) {
  GemmChoice choice{select_unpacked(problem), std::nullopt};
  if (!choice.unpacked || problem.may_keep_pack) choice.packed = select_packed(problem);
  return choice;
}

}  // namespace kernelserve
