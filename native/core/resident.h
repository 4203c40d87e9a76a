// Tensors that stay on the server, and the packed copies that products make of them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/memory.h"

namespace kernelserve {

using PackLayout = std::vector<Index>;  // everything that decides a pack's bytes, bar the tensor

// Packs belong to this very object, so a tensor that replaces it can never meet a stale one.
class Resident {
 public:
  Resident(const void* data, Index bytes, bool is_variable);
  ~Resident();

  char* data() const { return block_.data(); }
  Index bytes() const { return block_.bytes(); }
  bool is_variable() const { return is_variable_; }

  // The pack in this layout, made by `fill` if there is none. Null if it is too large to keep.
  std::shared_ptr<Block> pack(const PackLayout& layout, Index bytes,
                              const std::function<void(char*)>& fill) const;
  // Call after writing to data().
  void drop_packs() const;

 private:
  Block block_;
  bool is_variable_;
};

struct PackStats {
  Index count, bytes, packings;
};

// Past the limit, the packs used least recently go.
void set_pack_limit(Index bytes);
PackStats pack_stats();

}  // namespace kernelserve
