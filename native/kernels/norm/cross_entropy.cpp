#include "kernels/norm/cross_entropy.h"

#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "microkernels/microkernels.h"

namespace kernelserve {
namespace {

// Checks the labels, and calls body(row, label, scratch for a row of floats) with each.
template <class Body>
void for_each_label(const Buffer& buffer, Index classes, std::optional<Index> ignored,
                    const Body& body) {
  const Index *labels = buffer.as<Index>(), rows = buffer.count<Index>();
  for (Index row = 0; row < rows; ++row) {
    if (labels[row] == ignored || (0 <= labels[row] && labels[row] < classes)) continue;
    throw InvalidValue("labels must lie in [0, " + std::to_string(classes) + "), but element " +
                       std::to_string(row) + " is " + std::to_string(labels[row]));
  }
  const Scratch scratches(classes * sizeof(float));
  parallel_for(rows, 6 * (classes + 32) * kCostPerElement, [&](Index begin, Index end, int worker) {
    for (Index row = begin; row < end; ++row) body(row, labels[row], scratches.of<float>(worker));
  });
}

}  // namespace

KernelPtr make_cross_entropy(Index classes, DType dtype, std::optional<Index> ignored) {
  return function_kernel("kernelserve:cross_entropy", [=](Arguments& arguments) {
    const Source logits = arguments[0].source(dtype);
    const Target out = arguments.allocate(0, DType::float32, arguments[1].count<Index>());
    for_each_label(arguments[1], classes, ignored, [&](Index row, Index label, float* scratch) {
      float& loss = static_cast<float*>(out.data)[row] = 0;
      if (label == ignored) return;
      microkernels().softmax(as_floats(logits + row * classes, classes, scratch), scratch, 1,
                             classes, true);
      loss -= scratch[label];
    });
  });
}

KernelPtr make_cross_entropy_grad(Index classes, DType dtype, DType out_dtype,
                                  std::optional<Index> ignored) {
  return function_kernel("kernelserve:cross_entropy_grad", [=](Arguments& arguments) {
    const Source logits = arguments[0].source(dtype);
    const Target out = arguments.allocate(0, out_dtype, arguments[1].count<Index>() * classes);
    for_each_label(arguments[1], classes, ignored, [&](Index row, Index label, float* scratch) {
      float* result = floats_for(out + row * classes, scratch);
      if (label == ignored) {
        std::fill_n(result, classes, 0.0f);
      } else {
        microkernels().softmax(as_floats(logits + row * classes, classes, scratch), scratch, 1,
                               classes, false);
        scratch[label] -= 1;
        microkernels().binary(Function::multiply, {scratch, classes},
                              {arguments[2].as<float>() + row, 1}, result, classes);
      }
      store_floats(result, out + row * classes, classes);
    });
  });
}

}  // namespace kernelserve
