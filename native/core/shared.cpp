#include "core/shared.h"

#include <map>
#include <mutex>

namespace kernelserve {
namespace {

std::shared_ptr<const void> (*around_making)(const MakeShared&) = nullptr;

}  // namespace

void wrap_making(std::shared_ptr<const void> (*around)(const MakeShared&)) {
  around_making = around;
}

std::shared_ptr<const void> find_or_make(std::type_index type, const SharedKey& key,
                                         const MakeShared& make) {
  static std::mutex mutex;
  static std::map<std::pair<std::type_index, SharedKey>, std::weak_ptr<const void>> known;
  static std::size_t sweep_at = 0;

  const std::pair name{type, key};
  {
    const std::lock_guard lock(mutex);
    if (auto found = known[name].lock()) return found;
  }
  const auto made = around_making ? around_making(make) : make();

  const std::lock_guard lock(mutex);
  if (known.size() > sweep_at) {
    for (auto entry = known.begin(); entry != known.end();) {
      entry = entry->second.expired() ? known.erase(entry) : std::next(entry);
    }
    sweep_at = 2 * known.size();
  }
  if (auto found = known[name].lock()) return found;
  known[name] = made;
  return made;
}

}  // namespace kernelserve
