// What a kernel is, and what it sees while it runs.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/resident.h"

namespace kernelserve {

// The bytes in one slot of a running plan.
struct Buffer {
  const char* data = nullptr;
  Index bytes = 0;
  std::shared_ptr<Block> block;        // set if a kernel made the buffer
  const Resident* resident = nullptr;  // set if it is a resident tensor

  static Buffer copy_of(const char* data, Index bytes) {
    auto copy = std::make_shared<Block>(bytes);
    std::copy_n(data, bytes, copy->data());
    return {copy->data(), bytes, copy, nullptr};
  }

  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(data);
  }
  template <class T>
  Index count() const {
    return bytes / static_cast<Index>(sizeof(T));
  }
  Source source(DType dtype) const { return {dtype, data}; }
};

// A value that shapes could not rule out, such as a row index past the end.
struct InvalidValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int kAbsent = -1;  // the slot of an input not given or an output not wanted

// One step's view of the slots.
class Arguments {
 public:
  using Commit = std::function<void()>;

  Arguments(std::vector<Buffer>& slots, const std::vector<int>& inputs,
            const std::vector<int>& outputs)
      : slots_(slots), inputs_(inputs), outputs_(outputs) {}

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has(int input) const { return input < input_count() && inputs_[input] != kAbsent; }
  bool wants(int output) const { return outputs_[output] != kAbsent; }
  const Buffer& operator[](int input) const { return slots_[inputs_[input]]; }

  const Buffer* find(int input) const { return has(input) ? &(*this)[input] : nullptr; }
  // An optional float32 input; null if it is absent.
  const float* floats_or_null(int input) const {
    return has(input) ? (*this)[input].as<float>() : nullptr;
  }
  float scalar_or(int input, float absent) const {
    return has(input) ? *(*this)[input].as<float>() : absent;
  }

  // Memory for an output, which the kernel must fill. Its data is null if it is not wanted.
  Target allocate(int output, DType dtype, Index count) {
    if (!wants(output)) return {dtype, nullptr};
    auto block = std::make_shared<Block>(count * item_size(dtype));
    slots_[outputs_[output]] = {block->data(), block->bytes(), block, nullptr};
    return {dtype, block->data()};
  }

  // A kernel that writes to a variable leaves the write here. It must not fail, and is made once
  // every step of the plan has succeeded.
  Commit commit;

 private:
  std::vector<Buffer>& slots_;
  const std::vector<int>&inputs_, &outputs_;
};

class Kernel;

// One call's part in a launch that dynamic batching shares among several.
struct Member {
  const Kernel* kernel;
  Arguments* arguments;
};

// Built once from shapes and never changed, so request data cannot end up in a plan.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // Packs the resident weights among the inputs; other inputs may be empty.
  virtual void prepare(const Arguments&) const {}
  // Whether the kernel reads this input, when it is resident, only through its pack.
  virtual bool reads_only_pack(int) const { return false; }
  // Returns the name of the implementation that ran, which lives as long as the kernel.
  virtual const char* run(Arguments& arguments) const = 0;

  // Dynamic batching: calls at the same resident weight share one pass over it. This gives that
  // weight, or null, and must be cheap. The inputs that are not resident may still be empty.
  virtual const void* shared_weight(const Arguments&) const { return nullptr; }
  // Whether `other`, which has the same shared weight but may be any kernel, can run with this one.
  virtual bool can_batch_with(const Arguments&, const Member& /*other*/) const { return false; }
  // Does what run() does for each member. The first is this kernel's, and can batch with all the
  // others. If it throws, the members are run one by one.
  virtual const char* run_batched(const std::vector<Member>&) const { return nullptr; }

  // Working memory of one run that grows with the shapes.
  virtual Index scratch_bytes() const { return 0; }
  // Memory that the kernel holds on to, roughly.
  virtual Index held_bytes() const { return 0; }
};

using KernelPtr = std::shared_ptr<Kernel>;

}  // namespace kernelserve
