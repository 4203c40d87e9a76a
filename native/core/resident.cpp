#include "core/resident.h"

#include <atomic>
#include <cstring>
#include <limits>
#include <list>
#include <map>
#include <mutex>
#include <utility>

namespace kernelserve {
namespace {

std::atomic<Index> pack_clock{0};

class PackCache {
 public:
  using Key = std::pair<std::uintptr_t, PackLayout>;  // the tensor's address, and the layout

  std::shared_ptr<Block> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = packs_.find(key);
    if (found == packs_.end()) return nullptr;
    by_age_.splice(by_age_.end(), by_age_, found->second.age);
    found->second.used = pack_clock;
    return found->second.block;
  }

  // Drops nothing unless the packs that are unused since `since` make enough room.
  bool make_room(Index bytes, Index since) {
    const std::lock_guard lock(mutex_);
    Index room = limit_ - bytes_;
    for (auto key = by_age_.begin(); room < bytes; ++key) {
      if (key == by_age_.end() || packs_.at(*key).used >= since) return false;
      room += packs_.at(*key).block->bytes();
    }
    while (bytes_ > limit_ - bytes) erase(packs_.find(by_age_.front()));
    return true;
  }

  void add(const Key& key, const std::shared_ptr<Block>& block) {
    const std::lock_guard lock(mutex_);
    packs_.emplace(key, Pack{block, by_age_.insert(by_age_.end(), key), pack_clock});
    bytes_ += block->bytes();
    ++packings_;
  }

  void drop_all_of(std::uintptr_t tensor) {
    const std::lock_guard lock(mutex_);
    auto pack = packs_.lower_bound({tensor, {}});
    while (pack != packs_.end() && pack->first.first == tensor) erase(pack++);
  }

  void set_limit(Index bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

  PackStats stats() {
    const std::lock_guard lock(mutex_);
    return {static_cast<Index>(packs_.size()), bytes_, packings_};
  }

 private:
  struct Pack {
    std::shared_ptr<Block> block;
    std::list<Key>::iterator age;
    Index used;
  };

  void erase(std::map<Key, Pack>::iterator pack) {
    bytes_ -= pack->second.block->bytes();
    by_age_.erase(pack->second.age);
    packs_.erase(pack);
  }

  std::mutex mutex_;
  std::map<Key, Pack> packs_;
  std::list<Key> by_age_;
  Index bytes_ = 0, packings_ = 0, limit_ = std::numeric_limits<Index>::max();
};

// Never destroyed: Python may drop tensors after static destructors have run.
PackCache& cache() {
  static auto* instance = new PackCache;
  return *instance;
}

}  // namespace

Resident::Resident(const void* data, Index bytes, bool is_variable)
    : block_(bytes), is_variable_(is_variable), wanted_(pack_clock + 1), wanted_before_(wanted_) {
  if (bytes > 0) std::memcpy(block_.data(), data, bytes);
}

Resident::~Resident() { drop_packs(); }

std::shared_ptr<Block> Resident::pack(const PackLayout& layout, Index bytes,
                                      const std::function<void(char*)>& fill) const {
  const PackCache::Key key{reinterpret_cast<std::uintptr_t>(this), layout};
  if (wanted_ != pack_clock) wanted_before_ = std::exchange(wanted_, pack_clock);
  if (auto block = cache().find(key)) return block;
  if (!cache().make_room(bytes, wanted_before_)) return nullptr;
  auto block = std::make_shared<Block>(bytes);
  fill(block->data());
  cache().add(key, block);
  return block;
}

void Resident::drop_packs() const { cache().drop_all_of(reinterpret_cast<std::uintptr_t>(this)); }

void set_pack_limit(Index bytes) { cache().set_limit(bytes); }

void advance_pack_clock() { ++pack_clock; }

PackStats pack_stats() { return cache().stats(); }

}  // namespace kernelserve
