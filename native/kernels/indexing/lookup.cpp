// Kernels driven by indices that a request supplies, which are checked on every run.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"

namespace kernelserve {
namespace {

void check_indices(const Buffer& buffer, Index limit, const std::string& what) {
  const Index* indices = buffer.as<Index>();
  in_stages(buffer.count<Index>(), kStage, [&](Index at, Index end) {
    for (; at < end; ++at) {
      if (indices[at] < 0 || indices[at] >= limit) {
        throw InvalidValue(what + " must lie in [0, " + std::to_string(limit) + "), but element " +
                           std::to_string(at) + " is " + std::to_string(indices[at]));
      }
    }
  });
}

}  // namespace

KernelPtr make_check_rows(const std::string& what, Index height) {
  return function_kernel("kernelserve:check_indices",
                         [=](Arguments& arguments) { check_indices(arguments[0], height, what); });
}

KernelPtr make_gather(Index height, Index width, DType dtype, DType out) {
  return function_kernel("kernelserve:gather", [=](Arguments& arguments) {
    check_indices(arguments[1], height, "ids");
    const Source table = arguments[0].source(dtype);
    const Index *ids = arguments[1].as<Index>(), count = arguments[1].count<Index>();
    const Target rows = arguments.allocate(0, out, count * width);
    parallel_rows(count, (width + 32) * kCostPerElement, [&](Index begin, Index end, int) {
      for (Index at = begin; at < end; ++at) {
        in_stages(width, kStage, [&](Index first, Index last) {
          microkernels().convert(table + (ids[at] * width + first), rows + (at * width + first),
                                 last - first);
        });
      }
    });
  });
}

}  // namespace kernelserve
