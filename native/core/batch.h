// Dynamic batching: calls advance through their own plans together, and share each pass over a
// weight.
#pragma once

#include <exception>

#include "core/run.h"

namespace kernelserve {

struct BatchedCall {
  const Executable* plan;
  std::vector<Buffer> inputs;
  const Cancellation* cancellation;

  // A call ends with an outcome or a failure of its own, whatever happens to the other calls.
  Outcome outcome;
  std::exception_ptr failure;
};

struct BatchReport {
  double microseconds = 0;
  std::string batching_failure;  // why a shared launch failed, which its calls then ran alone
};

BatchReport run_batch(std::vector<BatchedCall>& calls);

}  // namespace kernelserve
