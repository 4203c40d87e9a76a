// Kernels driven by indices that a request supplies, which are checked on every run.
#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"

namespace kernelserve {
namespace {

void check_indices(const Buffer& buffer, Index limit, const std::string& what) {
  const Index* indices = buffer.as<Index>();
  for (Index at = 0, count = buffer.count<Index>(); at < count; ++at) {
    if (indices[at] < 0 || indices[at] >= limit) {
      throw InvalidValue(what + " must lie in [0, " + std::to_string(limit) + "), but element " +
                         std::to_string(at) + " is " + std::to_string(indices[at]));
    }
  }
}

// Gives each index a row of the output, which `write(index, row)` fills.
template <class Write>
void row_per_index(Arguments& arguments, const Buffer& indices, Index width, DType dtype,
                   const Write& write) {
  const Target out = arguments.allocate(0, dtype, indices.count<Index>() * width);
  parallel_for(indices.count<Index>(), (width + 32) * kCostPerElement,
               [&](Index begin, Index end, int) {
                 for (Index at = begin; at < end; ++at) {
                   write(indices.as<Index>()[at], out + at * width);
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
    row_per_index(arguments, arguments[1], width, out,
                  [&](Index id, Target row) { loops().convert(table + id * width, row, width); });
  });
}

KernelPtr make_one_hot(Index classes) {
  return function_kernel("kernelserve:one_hot", [=](Arguments& arguments) {
    check_indices(arguments[0], classes, "labels");
    row_per_index(arguments, arguments[0], classes, DType::float32, [&](Index label, Target row) {
      auto* values = static_cast<float*>(row.data);
      std::fill_n(values, classes, 0.0f);
      values[label] = 1;
    });
  });
}

}  // namespace kernelserve
