// A function of one 8-bit tensor, as a lookup table.
#pragma once

#include "core/kernel.h"

namespace kernelserve {

// x[rows, columns], table[256, columns] -> out[rows, columns], all of bytes. An element's bits,
// read as unsigned, choose its row of the table. With one column, all elements share the table.
KernelPtr make_byte_lookup(Index columns);

}  // namespace kernelserve
