#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace kernelserve {
namespace {

constexpr Index kMiB = 1 << 20;
constexpr Index kHugePage = 2 * kMiB;
constexpr Index kLargestKept = 64 * kMiB;
constexpr std::size_t kMostBlocksKept = 128;

constexpr Index kSmallestMapped = 32 * 1024;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuses = false;  // AddressSanitizer can only guard what malloc gave
#else
constexpr bool kReuses = true;
#endif

bool from_malloc(Index bytes) { return !kReuses || bytes < kSmallestMapped; }

// Four classes per doubling. The slack costs nothing until it is touched.
Index size_class(Index bytes) {
  const int bits = 63 - __builtin_clzll(bytes);
  return round_up(bytes, Index{1} << (bits - 2));
}

// Only the first `dense` bytes get huge pages, each of which is resident once any of it is touched.
void* map_pages(Index bytes, [[maybe_unused]] Index dense) {
  const Index slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  if (slack == 0) return mapped;

  const auto address = reinterpret_cast<Index>(mapped);
  const Index lead = round_up(address, kHugePage) - address;
  char* aligned = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(aligned + bytes, slack - lead);
#ifdef MADV_HUGEPAGE
  const Index huge = dense == bytes ? bytes : dense / kHugePage * kHugePage;
  madvise(aligned, huge, MADV_HUGEPAGE);
  if (huge < bytes) madvise(aligned + huge, bytes - huge, MADV_NOHUGEPAGE);
#endif
  return aligned;
}

class Pool {
 public:
  Pool() { idle_.reserve(kMostBlocksKept + 1); }

  // Gives the smallest idle block of `bytes` to `most` bytes, and sets `bytes` to its size.
  void* take(Index& bytes, Index most, Index dense) {
    {
      const std::lock_guard lock(mutex_);
      // The block returned last is the likeliest to be in a CPU cache still.
      auto found = idle_.rend();
      for (auto block = idle_.rbegin(); block != idle_.rend() && most >= bytes; ++block) {
        if (block->bytes < bytes || block->bytes > most) continue;
        found = block;
        most = block->bytes - 1;
      }
      if (found != idle_.rend()) {
        void* data = found->data;
        bytes = found->bytes;
        idle_.erase(std::next(found).base());
        idle_bytes_ -= bytes;
        return data;
      }
    }
    return map_pages(bytes, dense);
  }

  void give_back(void* data, Index bytes) {
    if (bytes > kLargestKept) {
      munmap(data, bytes);
      return;
    }
    const std::lock_guard lock(mutex_);
    idle_.push_back({data, bytes});
    idle_bytes_ += bytes;
    while (idle_bytes_ > limit_ || idle_.size() > kMostBlocksKept) drop_oldest();
  }

  void set_limit(Index bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    while (!idle_.empty()) drop_oldest();
  }

 private:
  void drop_oldest() {
    munmap(idle_.front().data, idle_.front().bytes);
    idle_bytes_ -= idle_.front().bytes;
    idle_.erase(idle_.begin());
  }

  struct Idle {
    void* data;
    Index bytes;
  };
  std::mutex mutex_;
  std::vector<Idle> idle_;  // oldest first
  Index idle_bytes_ = 0, limit_ = 0;
};

// The small blocks that a thread freed last. A step of decoding takes thousands, and malloc has no
// fast path for aligned ones, nor for those that another thread frees.
class Spares {
 public:
  static constexpr Index kSmallest = 256, kClasses = 8, kMostEach = 24;
  static_assert(kSmallest << (kClasses - 1) == kSmallestMapped);

  static Index class_of(Index bytes) {
    return 63 - __builtin_clzll((bytes - 1) / kSmallest * 2 + 1);
  }

  ~Spares() {
    for (Index size = 0; size < kClasses; ++size) {
      std::for_each_n(blocks_[size], counts_[size], std::free);
    }
  }
  void* take(Index size) { return counts_[size] ? blocks_[size][--counts_[size]] : nullptr; }
  bool keep(Index size, void* data) {
    if (counts_[size] == kMostEach) return false;
    blocks_[size][counts_[size]++] = data;
    return true;
  }

 private:
  void* blocks_[kClasses][kMostEach];
  Index counts_[kClasses] = {};
};

// Only a thread that has taken a brief block has spares, and it has none once it is ending.
thread_local Spares* spares = nullptr;

Spares* own_spares() {
  thread_local struct Owner {
    Spares own;
    Owner() { spares = &own; }
    ~Owner() { spares = nullptr; }
  } owner;
  return spares;
}

// Never destroyed: Python may drop blocks after static destructors have run.
Pool& pool() {
  static auto* instance = new Pool;
  return *instance;
}

}  // namespace

void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 4 * kMiB);
  mallopt(M_TRIM_THRESHOLD, 8 * kMiB);
#endif
}

void set_pool_limit(Index bytes) { pool().set_limit(bytes); }

void release_freed_memory() {
  pool().clear();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

Block::Block(Index bytes, Lifetime lifetime) : bytes_(bytes) {
  if (bytes < 0 || bytes > Index{1} << 60) throw std::bad_alloc();
  if (!from_malloc(bytes)) {
    // While lengths keep changing, the pool would otherwise gather blocks of every class.
    const bool may_borrow = lifetime == Lifetime::brief && bytes < kHugePage;
    capacity_ = size_class(bytes);
    // A lasting block is counted by its bytes, so its slack must stay untouched.
    const Index dense = lifetime == Lifetime::lasting ? bytes : capacity_;
    data_ = pool().take(capacity_, may_borrow ? 4 * capacity_ : capacity_, dense);
    return;
  }
  if (kReuses && lifetime == Lifetime::brief && bytes > 0) {
    const Index size = Spares::class_of(bytes);
    capacity_ = Spares::kSmallest << size;
    if (Spares* own = own_spares(); own && (data_ = own->take(size))) return;
  }
  if (posix_memalign(&data_, kCacheLine, std::max({bytes, capacity_, Index{1}})) != 0) {
    throw std::bad_alloc();
  }
}

Block::~Block() {
  if (from_malloc(bytes_)) {
    if (!capacity_ || !spares || !spares->keep(Spares::class_of(capacity_), data_))
      std::free(data_);
  } else {
    pool().give_back(data_, capacity_);
  }
}

}  // namespace kernelserve
