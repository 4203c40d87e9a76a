// Objects that are slow to make, such as primitives, which all the plans that need one share.
#pragma once

#include <functional>
#include <memory>
#include <typeindex>
#include <vector>

#include "core/dtype.h"

namespace kernelserve {

using SharedKey = std::vector<Index>;  // everything that decides the object, bar its type
using MakeShared = std::function<std::shared_ptr<const void>()>;

// `around` gets to call each `make`. The bindings release the GIL there, and only there: a thread
// that gave it up for every quick kernel would wait milliseconds each time to get it back.
void wrap_making(std::shared_ptr<const void> (*around)(const MakeShared& make));

std::shared_ptr<const void> find_or_make(std::type_index type, const SharedKey& key,
                                         const MakeShared& make);

// The T under this key, which goes with its last user. Nobody waits for another's `make`: if two
// threads make one at once, the first to end is kept.
template <class T, class Make>
std::shared_ptr<const T> shared(const SharedKey& key, const Make& make) {
  return std::static_pointer_cast<const T>(
      find_or_make(typeid(T), key, [&] { return std::make_shared<const T>(make()); }));
}

}  // namespace kernelserve
