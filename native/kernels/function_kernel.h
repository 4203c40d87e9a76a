// A kernel from a function, for those that need nothing built ahead.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

template <class Run>
KernelPtr function_kernel(const char* name, Run body) {
  struct FunctionKernel final : Kernel {
    FunctionKernel(const char* kernel_name, Run run) : name_(kernel_name), run_(std::move(run)) {}

    const char* run(Arguments& arguments) const override {
      run_(arguments);
      return name_;
    }

    const char* name_;
    Run run_;
  };
  return std::make_shared<FunctionKernel>(name, std::move(body));
}

}  // namespace kernelserve
