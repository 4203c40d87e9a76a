// Tensors that stay on the server, and the packed copies that GEMMs make of them.
// Values that are folded from constants are kept in the same way, and within the same limit.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/memory.h"

namespace kernelserve {

class AdamState;  // in kernels/optim/variables.h

using PackLayout = std::vector<Index>;  // everything that decides a pack's bytes, bar the tensor

// What the tensors of one model take, and the packs that are pinned to them.
struct Holdings {
  std::atomic<Index> tensor_bytes{0}, pack_bytes{0};
  std::atomic<Index> pack_limit{std::numeric_limits<Index>::max()};
};

// Packs belong to this very object, so a tensor that replaces it can never meet a stale one.
class Resident {
 public:
  Resident(const void* data, Index bytes, bool is_variable);
  Resident(std::shared_ptr<Block> block, bool is_variable);
  ~Resident();

  char* data() const { return block_ ? block_->data() : nullptr; }
  Index bytes() const { return bytes_; }
  const std::shared_ptr<Block>& block() const { return block_; }
  Index serial() const { return serial_; }  // no other tensor ever has it
  bool is_variable() const { return is_variable_; }
  bool is_released() const { return !block_; }

  // Counts the tensor in `holdings`. The packs that fit there last as long as it does, outside the
  // cache. Call it once, before any other use.
  void pin(std::shared_ptr<Holdings> holdings);
  // Frees the tensor, and leaves its pinned packs, if it has any. Any other use of it throws from
  // then on. Nothing may be reading it.
  void release();
  void throw_if_released() const;

  // The pack in this layout, made by `fill` if there is none. Null if there is no room for it.
  // Nobody waits for another's `fill`, whose plan may be paused. The first to end is kept.
  std::shared_ptr<Block> pack(const PackLayout& layout, Index bytes,
                              const std::function<void(char*)>& fill) const;
  // The value that was folded from this tensor as `key` says; null if none is kept.
  std::shared_ptr<const Resident> folded(const PackLayout& key) const;
  // Keeps `block` as the folded value under `key`. Null if there is no room for it.
  std::shared_ptr<const Resident> keep(const PackLayout& key, std::shared_ptr<Block> block) const;
  // Call after writing to data().
  void drop_packs() const;

  std::shared_ptr<AdamState> adam;  // of a variable that Adam trains
  // Of a float32 constant, once it has been looked for: the smallest dtype that loses nothing.
  mutable std::atomic<std::optional<DType>> narrowest{std::nullopt};

 private:
  std::shared_ptr<void> find(const PackLayout& layout) const;
  std::shared_ptr<Block> pinned(const PackLayout& layout) const;
  // When a pack of this tensor was last requested. Packs unused since then may be evicted for it.
  Index last_wanted() const;

  std::shared_ptr<Block> block_;
  Index bytes_, serial_;
  bool is_variable_;
  std::shared_ptr<Holdings> holdings_;  // null unless it is pinned
  mutable std::mutex mutex_;            // for what follows
  mutable std::map<PackLayout, std::shared_ptr<Block>> pinned_;
  // By the pack clock: the last run that wanted a pack of this tensor, and the one before that.
  mutable Index wanted_, wanted_before_;
};

struct PackStats {
  Index count, bytes, packings;
};

// Past the limit, a packed weight is evicted only if it has not been used since the new one was
// last requested. Plain LRU would evict, of weights that are used in turn, always the next one.
void set_pack_limit(Index bytes);
// Call it as each run of a plan starts.
void advance_pack_clock();
PackStats pack_stats();

}  // namespace kernelserve
