// The transforms of Winograd convolution, which microkernels().windows->winograd points to.
//
// F(m, 3) makes a tile of m x m outputs from (m + 2) x (m + 2) inputs, with one multiplication for
// each of those positions. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
#pragma once

#include "microkernels/microkernels.h"

namespace kernelserve {

// F(2, 3) interpolates at 0, ±1 and infinity, and F(4, 3) at 0, ± these two and infinity. They
// round less than the usual 1 and 2, since their powers stay closer together.
constexpr float kWinogradNear = 0.625f, kWinogradFar = 1.5f;

// Both take 16 channels or more. A row of `positions` holds the channels of one position.
struct WinogradTransforms {
  // `pixels` points to the channels of each input under the tile, row by row.
  void (*input)(const float* const* pixels, Index channels, Rows<float> positions);
  // Writes m lines of m pixels. False if any output is not finite.
  bool (*output)(Rows<const float> positions, Index channels, Rows<float> lines);
};

struct WinogradMicrokernels {
  WinogradTransforms two, four;
};

}  // namespace kernelserve
