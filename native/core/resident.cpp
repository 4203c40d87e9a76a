#include "core/resident.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace kernelserve {
namespace {

std::atomic<Index> pack_clock{0}, packings{0}, serials{0};

constexpr Index kFoldBytes = 512;  // what a folded value takes beyond its data and its key

class PackCache {
 public:
  using Key = std::pair<Index, PackLayout>;  // the tensor's serial number, and the layout

  std::shared_ptr<void> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = packs_.find(key);
    if (found == packs_.end()) return nullptr;
    by_age_.splice(by_age_.end(), by_age_, found->second.age);
    found->second.used = pack_clock;
    return found->second.content;
  }

  // Drops nothing unless the packs that are unused since `since` make enough room.
  bool make_room(Index bytes, Index since) {
    Dropped dropped;
    const std::lock_guard lock(mutex_);
    return make_room(bytes, since, dropped);
  }

  // Returns what is kept under the key, which another thread may have added. Null if nothing is.
  std::shared_ptr<void> add(const Key& key, std::shared_ptr<void> content, Index bytes,
                            Index since) {
    Dropped dropped;
    const std::lock_guard lock(mutex_);
    if (const auto found = packs_.find(key); found != packs_.end()) return found->second.content;
    if (!make_room(bytes, since, dropped)) return nullptr;
    auto& [kept_key, pack] = *packs_.emplace(key, Pack{content, bytes, {}, pack_clock}).first;
    pack.age = by_age_.insert(by_age_.end(), &kept_key);
    bytes_ += bytes;
    return content;
  }

  void drop_all_of(Index tensor) {
    Dropped dropped;
    const std::lock_guard lock(mutex_);
    auto pack = packs_.lower_bound({tensor, {}});
    while (pack != packs_.end() && pack->first.first == tensor) erase(pack++, dropped);
  }

  void set_limit(Index bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }

  PackStats stats() {
    const std::lock_guard lock(mutex_);
    return {static_cast<Index>(packs_.size()), bytes_, packings};
  }

 private:
  struct Pack {
    std::shared_ptr<void> content;  // a block, or a folded tensor
    Index bytes;
    std::list<const Key*>::iterator age;
    Index used;
  };
  // Destroyed once the lock is released, since a folded tensor then drops packs of its own.
  using Dropped = std::vector<std::shared_ptr<void>>;

  bool make_room(Index bytes, Index since, Dropped& dropped) {
    Index room = limit_ - bytes_;
    for (auto key = by_age_.begin(); room < bytes; ++key) {
      if (key == by_age_.end() || packs_.at(**key).used >= since) return false;
      room += packs_.at(**key).bytes;
    }
    while (bytes_ > limit_ - bytes) erase(packs_.find(*by_age_.front()), dropped);
    return true;
  }

  void erase(std::map<Key, Pack>::iterator pack, Dropped& dropped) {
    dropped.push_back(pack->second.content);
    bytes_ -= pack->second.bytes;
    by_age_.erase(pack->second.age);
    packs_.erase(pack);
  }

  std::mutex mutex_;
  std::map<Key, Pack> packs_;
  std::list<const Key*> by_age_;
  Index bytes_ = 0, limit_ = std::numeric_limits<Index>::max();
};

// Never destroyed: Python may drop tensors after static destructors have run.
PackCache& cache() {
  static auto* instance = new PackCache;
  return *instance;
}

}  // namespace

Resident::Resident(std::shared_ptr<Block> block, bool is_variable)
    : block_(std::move(block)),
      bytes_(block_->bytes()),
      serial_(++serials),
      is_variable_(is_variable),
      wanted_(pack_clock + 1),
      wanted_before_(wanted_) {}

Resident::Resident(const void* data, Index bytes, bool is_variable)
    : Resident(std::make_shared<Block>(bytes, Block::Lifetime::lasting), is_variable) {
  if (bytes > 0) std::memcpy(block_->data(), data, bytes);
}

Resident::~Resident() {
  drop_packs();
  if (!holdings_) return;
  if (block_) holdings_->tensor_bytes -= bytes_;
  for (const auto& [layout, pack] : pinned_) holdings_->pack_bytes -= pack->bytes();
}

void Resident::pin(std::shared_ptr<Holdings> holdings) {
  holdings_ = std::move(holdings);
  holdings_->tensor_bytes += bytes_;
}

void Resident::release() {
  if (!holdings_) throw std::logic_error("only a model's own tensor can be released");
  if (block_) holdings_->tensor_bytes -= bytes_;
  block_.reset();
}

void Resident::throw_if_released() const {
  if (is_released()) throw std::logic_error("a weight was read of which only a pack is left");
}

std::shared_ptr<void> Resident::find(const PackLayout& layout) const {
  {
    const std::lock_guard lock(mutex_);
    if (wanted_ != pack_clock) wanted_before_ = std::exchange(wanted_, pack_clock);
  }
  return cache().find({serial_, layout});
}

std::shared_ptr<Block> Resident::pinned(const PackLayout& layout) const {
  const std::lock_guard lock(mutex_);
  const auto found = pinned_.find(layout);
  return found == pinned_.end() ? nullptr : found->second;
}

Index Resident::last_wanted() const {
  const std::lock_guard lock(mutex_);
  return std::min(wanted_before_, wanted_);
}

std::shared_ptr<Block> Resident::pack(const PackLayout& layout, Index bytes,
                                      const std::function<void(char*)>& fill) const {
  if (auto found = holdings_ ? pinned(layout) : nullptr) return found;
  if (auto found = find(layout)) return std::static_pointer_cast<Block>(found);
  throw_if_released();
  const bool pins = holdings_ && bytes <= holdings_->pack_limit - holdings_->pack_bytes;
  if (!pins && !cache().make_room(bytes, last_wanted())) return nullptr;
  const auto block = std::make_shared<Block>(bytes, Block::Lifetime::lasting);
  fill(block->data());
  ++packings;
  if (pins) {
    const std::lock_guard lock(mutex_);
    const auto [pack, is_new] = pinned_.emplace(layout, block);
    if (is_new) holdings_->pack_bytes += bytes;
    return pack->second;
  }
  const auto kept = cache().add({serial_, layout}, block, bytes, last_wanted());
  return kept ? std::static_pointer_cast<Block>(kept) : block;
}

std::shared_ptr<const Resident> Resident::folded(const PackLayout& key) const {
  return std::static_pointer_cast<const Resident>(find(key));
}

std::shared_ptr<const Resident> Resident::keep(const PackLayout& key,
                                               std::shared_ptr<Block> block) const {
  const Index bytes = block->bytes() + key.size() * sizeof(Index) + kFoldBytes;
  const auto value = std::make_shared<Resident>(std::move(block), false);
  return std::static_pointer_cast<Resident>(
      cache().add({serial_, key}, value, bytes, last_wanted()));
}

void Resident::drop_packs() const { cache().drop_all_of(serial_); }

void set_pack_limit(Index bytes) { cache().set_limit(bytes); }

void advance_pack_clock() { ++pack_clock; }

PackStats pack_stats() { return cache().stats(); }

}  // namespace kernelserve
