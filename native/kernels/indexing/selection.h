// Kernels that choose among elements by their values. How many they choose is known only
// afterwards.
#pragma once

#include "kernels/kernels.h"

namespace kernelserve {

// bool [size] -> int64: how many are true.
KernelPtr make_count_true(Index size);

// bool `shape` -> int64 [rank, count]: the coordinates of the true elements, in row-major order.
KernelPtr make_nonzero(const Shape& shape, Index count);

// float32 boxes [batch, count, 4], float32 scores [batch, classes, count], int64 most, float32
// iou_threshold, float32 score_threshold? -> int64 [batch, classes, capacity]: the boxes that
// greedy non-maximum suppression keeps, best first, and then -1. A box is two opposite corners, or
// if it is `centred` its centre and its size.
KernelPtr make_suppress(Index batch, Index classes, Index count, Index capacity, bool centred);

}  // namespace kernelserve
