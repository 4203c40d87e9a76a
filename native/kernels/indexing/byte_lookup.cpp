#include "kernels/indexing/byte_lookup.h"

#include "kernels/function_kernel.h"
#include "kernels/indexing/moving.h"

namespace kernelserve {
namespace {

using Byte = std::uint8_t;

template <class Entry>
void look_up(const Byte* x, Byte* out, Index count, Entry entry) {
#pragma GCC unroll 8
  for (Index at = 0; at < count; ++at) out[at] = entry(x[at], at);
}

}  // namespace

KernelPtr make_byte_lookup(Index columns) {
  return function_kernel("kernelserve:byte_lookup", [columns](Arguments& arguments) {
    const Byte *x = arguments[0].as<Byte>(), *table = arguments[1].as<Byte>();
    const Index count = arguments[0].count<Byte>();
    auto* out = static_cast<Byte*>(arguments.allocate(0, DType::uint8, count).data);
    const Index width = columns == 1 ? count : columns;
    if (count == 0) return;
    parallel_row_parts(
        count / width, width, kCostPerElement, [=](Index row, Index begin, Index end) {
          const Index first = row * width + begin;
          if (columns == 1) {
            look_up(x + first, out + first, end - begin,
                    [=](Index byte, Index) { return table[byte]; });
          } else {
            look_up(
                x + first, out + first, end - begin,
                [=, own = table + begin](Index byte, Index at) { return own[byte * width + at]; });
          }
        });
  });
}

}  // namespace kernelserve
