// Aligned memory from a pool, so that a warm request meets no page faults.
#pragma once

#include "core/dtype.h"

namespace kernelserve {

constexpr Index kCacheLine = 64;

// Makes malloc hold on to a few megabytes. Left alone it returns whatever exceeds 128 KiB to the
// system, and the bodies of each burst of requests then fault their pages in again.
void keep_freed_memory();
// Bounds the freed blocks that the pool keeps.
void set_pool_limit(Index bytes);
// Returns every free page to the system: the pool's, and those in the middle of malloc's heap.
void release_freed_memory();

// Uninitialised bytes, aligned to a cache line, that go back to the pool when dropped.
class Block {
 public:
  // A short-lived block may reuse a larger one that lies idle in the pool.
  enum class Lifetime { brief, lasting };

  explicit Block(Index bytes, Lifetime lifetime = Lifetime::brief);
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  template <class T = char>
  T* data() const {
    return static_cast<T*>(data_);
  }
  Index bytes() const { return bytes_; }

 private:
  void* data_;
  Index bytes_, capacity_ = 0;
};

}  // namespace kernelserve
