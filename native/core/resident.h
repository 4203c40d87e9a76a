// Tensors that stay on the server, and the packed copies that products make of them.
// Values that are folded from constants are kept in the same way, and within the same limit.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/memory.h"

namespace kernelserve {

class AdamState;  // in kernels/variables.h

using PackLayout = std::vector<Index>;  // everything that decides a pack's bytes, bar the tensor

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

  // From now on its packs last as long as it does, and are outside the limit.
  void pin() { is_pinned_ = true; }
  // Frees the tensor, and leaves its pinned packs. Any other use of it throws from then on.
  // Nothing may be reading it.
  void release();
  void throw_if_released() const;

  // The pack in this layout, made by `fill` if there is none. Null if there is no room for it.
  // Nobody waits for another's `fill`, whose plan may be paused. The first to end is kept.
  std::shared_ptr<Block> pack(const PackLayout& layout, Index bytes,
                              const std::function<void(char*)>& fill) const;
  // The value that was folded from this tensor as `key` says; null if none is kept.
  std::shared_ptr<const Resident> folded(const PackLayout& key) const;
  // Makes `block` that value. Null if there is no room for it.
  std::shared_ptr<const Resident> keep(const PackLayout& key, std::shared_ptr<Block> block) const;
  // Call after writing to data().
  void drop_packs() const;

  std::shared_ptr<AdamState> adam;  // of a variable that Adam trains

 private:
  std::shared_ptr<void> find(const PackLayout& layout) const;
  std::shared_ptr<Block> pinned(const PackLayout& layout) const;
  // A pack that has not been used since then may make way for one of this tensor.
  Index last_wanted() const;

  std::shared_ptr<Block> block_;
  Index bytes_, serial_;
  bool is_variable_, is_pinned_ = false;
  mutable std::mutex mutex_;  // for what follows
  mutable std::map<PackLayout, std::shared_ptr<Block>> pinned_;
  // By the pack clock: the last run that wanted a pack of this tensor, and the one before that.
  mutable Index wanted_, wanted_before_;
};

struct PackStats {
  Index count, bytes, packings;
};

// Past the limit, a pack makes way only if it has lain unused since the newcomer's tensor was last
// wanted. Dropping the least recently used one regardless would drop, from weights that are used
// in turn, always the one that is needed next.
void set_pack_limit(Index bytes);
// Call it as each run of a plan starts.
void advance_pack_clock();
PackStats pack_stats();

}  // namespace kernelserve
