// oneDNN primitives, made single-threaded so that any worker can run one on a tile.
#pragma once

#include <atomic>
#include <dnnl.hpp>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "core/memory.h"

namespace kernelserve {

#ifdef __x86_64__
constexpr bool kIsX86 = true;
#else
constexpr bool kIsX86 = false;
#endif

// oneDNN's BLAS-style products, which it optimizes only for x86-64.
constexpr const char* kGemmName = kIsX86 ? "gemm:jit" : "gemm:ref";

const dnnl::engine& cpu_engine();
dnnl::memory::data_type onednn_type(DType dtype);
dnnl::memory::desc dense_matrix(Index rows, Index columns, DType dtype);
// Leaves the scratchpad to us, without which a primitive is tied to the thread that made it.
dnnl::primitive_attr own_scratchpad();

// Whether the descriptor exists and is not one of oneDNN's slow reference implementations.
bool is_optimized(const dnnl::primitive_desc_base& descriptor);
bool has_native_bfloat16();
bool has_amx();
bool has_vnni();
std::string onednn_version();
std::string onednn_isa();

// Keeps oneDNN to the calling thread, then gives OpenMP back as it was: torch may share it.
class SingleThreaded {
 public:
  SingleThreaded();
  ~SingleThreaded();

 private:
  int previous_;
};

class Primitive {
 public:
  // About what one primitive's generated code and descriptors take.
  static constexpr Index kHeldBytes = 48 * 1024;

  // `arguments` are the DNNL_ARG_* values for which run() will be given addresses.
  Primitive(const dnnl::primitive_desc_base& descriptor, std::vector<int> arguments);

  // Plans that need the same primitive share it, and it goes with the last of them.
  static std::shared_ptr<const Primitive> shared(const std::vector<Index>& key,
                                                 const std::function<Primitive()>& make);

  const std::string& name() const { return name_; }
  Index scratchpad_bytes() const { return scratchpad_bytes_; }
  void run(int worker, std::initializer_list<const void*> addresses, void* scratchpad) const;

 private:
  // What oneDNN needs to be told addresses, which one thread can use at a time.
  struct alignas(kCacheLine) Binding {
    std::atomic<bool> is_taken{false};
    dnnl::stream stream;
    std::vector<dnnl::memory> memories;
    std::vector<dnnl_exec_arg_t> arguments;
  };

  Binding& take_binding(int worker) const;

  dnnl::primitive primitive_;
  std::string name_;
  Index scratchpad_bytes_;
  mutable std::vector<Binding> bindings_;  // one for each worker of every lane, and a spare
};

using PrimitivePtr = std::shared_ptr<const Primitive>;

}  // namespace kernelserve
