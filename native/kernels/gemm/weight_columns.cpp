// Reads an embedding out of the pack of the matmul that it is tied to.
#include "core/threads.h"
#include "kernels/gemm/panels.h"
#include "kernels/indexing/indexing.h"

namespace kernelserve {
namespace {

enum Input { kIds, kY, kYScale, kYZeroPoint };

class WeightColumns final : public Kernel {
 public:
  WeightColumns(Panels panels, Index k, Index n) : panels_(std::move(panels)), k_(k), n_(n) {}

  void prepare(const Arguments& arguments) const override { pack_of(arguments); }
  bool reads_only_pack(int input) const override { return input != kIds; }

  const char* run(Arguments& arguments) const override {
    const Buffer* ids = arguments.find(kIds);
    if (ids) check_tuples(*ids, {n_});
    Pack pack = pack_of(arguments);
    if (!pack) {
      const Weight weight{arguments[kY], arguments.find(kYScale), arguments.find(kYZeroPoint)};
      pack = {panels_.pack_all(weight), panels_.panel_bytes()};
    }
    const Index count = ids ? ids->count<Index>() : n_;
    auto* out = static_cast<float*>(arguments.allocate(0, DType::float32, count * k_).data);
    parallel_for(count, 16 * k_ * kCostPerElement, [&](Index begin, Index end, int) {
      for (Index at = begin; at < end; ++at) {
        panels_.read_column(pack, ids ? (ids->as<Index>()[at] + n_) % n_ : at, out + at * k_);
      }
    });
    return "kernelserve:weight_columns";
  }

 private:
  Pack pack_of(const Arguments& arguments) const {
    return panels_.smallest_pack(arguments[kY], arguments.find(kYScale),
                                 arguments.find(kYZeroPoint));
  }

  Panels panels_;
  Index k_, n_;
};

}  // namespace

KernelPtr make_weight_columns(const MatmulShape& shape) {
  const SingleThreaded single_threaded;
  Panels panels = panels_of(shape, *select_gemm(problem_of(shape)).packed);
  if (!panels.is_readable()) return nullptr;
  return std::make_shared<WeightColumns>(std::move(panels), shape.k, shape.n);
}

}  // namespace kernelserve
