// Calls that advance through their own plans together, and share each pass over a weight.
#pragma once

#include <exception>

#include "core/run.h"

namespace kernelserve {

struct GroupedCall {
  const Executable* plan;
  std::vector<Buffer> inputs;
  const Cancellation* cancellation;

  // It ends with one of these, whatever happens to the others.
  Outcome outcome;
  std::exception_ptr failure;
};

struct GroupReport {
  double microseconds = 0;
  std::string failed_merge;  // why a shared launch failed, which its calls then ran alone
};

GroupReport run_group(std::vector<GroupedCall>& calls);

}  // namespace kernelserve
