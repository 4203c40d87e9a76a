// oneDNN primitives, made single-threaded so that any worker can run one on a tile.
#pragma once

#include <algorithm>
#include <atomic>
#include <dnnl.hpp>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/memory.h"
#include "core/shared.h"

namespace kernelserve {

#ifdef __x86_64__
constexpr bool kIsX86 = true;
#else
constexpr bool kIsX86 = false;
#endif

// oneDNN's BLAS-style GEMMs, which it optimizes only for x86-64.
constexpr const char* kGemmName = kIsX86 ? "gemm:jit" : "gemm:ref";

// Keeps float32 in float32, whatever ONEDNN_DEFAULT_FPMATH_MODE says. It must precede any GEMM.
void pin_fpmath_mode();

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
// Whether KERNELSERVE_BACKEND=onednn turns off our GEMM and convolution kernels wherever oneDNN
// can do the job. That is how the benchmark measures them.
bool only_onednn();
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

  const std::string& name() const { return name_; }
  Index scratchpad_bytes() const { return scratchpad_bytes_; }
  void run(int worker, std::initializer_list<const void*> addresses, void* scratchpad) const;

 private:
  // The stream and memory objects that give a primitive its addresses. One thread uses them at a
  // time.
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

// One operation for several numbers of rows. A primitive's sizes are compiled in, so any other
// number is cut into these, and then needs no new code.
class RowPrimitives {
 public:
  void add(Index rows, PrimitivePtr primitive) {
    scratchpad_bytes_ = std::max(scratchpad_bytes_, primitive->scratchpad_bytes());
    by_rows_[rows] = std::move(primitive);
  }

  Index count() const { return static_cast<Index>(by_rows_.size()); }
  const std::string& name() const { return by_rows_.begin()->second->name(); }
  Index scratchpad_bytes() const { return scratchpad_bytes_; }

  // Calls body(primitive, first row) on pieces of `rows`, each the largest that leaves either
  // nothing or enough for the smallest. Returns whether they have covered all the rows.
  template <class Body>
  bool cover(Index rows, const Body& body) const {
    for (Index left = rows; left > 0;) {
      auto piece = by_rows_.find(left);
      if (piece == by_rows_.end()) piece = by_rows_.lower_bound(left - by_rows_.rbegin()->first);
      if (piece == by_rows_.end()) return false;
      body(*piece->second, rows - left);
      left -= piece->first;
    }
    return true;
  }
  bool covers(Index rows) const {
    return count() > 0 && cover(rows, [](const Primitive&, Index) {});
  }

 private:
  std::map<Index, PrimitivePtr, std::greater<>> by_rows_;
  Index scratchpad_bytes_ = 0;
};

}  // namespace kernelserve
