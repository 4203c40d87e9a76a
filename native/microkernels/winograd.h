// Winograd's transforms of a tile, on a vector of channels at a time. Part of microkernels.cpp.
#pragma once

#include "microkernels/transpose.h"
#include "microkernels/winograd_table.h"

namespace kernelserve {
namespace {
namespace winograd {

constexpr float kA = kWinogradNear, kB = kWinogradFar, kAA = kA * kA, kBB = kB * kB;

// Along one axis. The positions are in the order 0, a, -a, b, -b, infinity.
KERNELSERVE_INLINE void to_positions(const Vector (&x)[6], Vector (&to)[6]) {
  const Vector even_a = x[4] - kBB * x[2], odd_a = x[3] - kBB * x[1];
  const Vector even_b = x[4] - kAA * x[2], odd_b = x[3] - kAA * x[1];
  to[0] = x[4] - (kAA + kBB) * x[2] + kAA * kBB * x[0];
  to[1] = even_a + kA * odd_a;
  to[2] = even_a - kA * odd_a;
  to[3] = even_b + kB * odd_b;
  to[4] = even_b - kB * odd_b;
  to[5] = x[5] - (kAA + kBB) * x[3] + kAA * kBB * x[1];
}

KERNELSERVE_INLINE void from_positions(const Vector (&x)[6], Vector (&to)[4]) {
  const Vector even_a = x[1] + x[2], odd_a = x[1] - x[2];
  const Vector even_b = x[3] + x[4], odd_b = x[3] - x[4];
  to[0] = x[0] + even_a + even_b;
  to[1] = kA * odd_a + kB * odd_b;
  to[2] = kAA * even_a + kBB * even_b;
  to[3] = x[5] + kA * kAA * odd_a + kB * kBB * odd_b;
}

// The positions are in the order 0, 1, -1, infinity.
KERNELSERVE_INLINE void to_positions(const Vector (&x)[4], Vector (&to)[4]) {
  to[0] = x[2] - x[0];
  to[1] = x[2] + x[1];
  to[2] = x[2] - x[1];
  to[3] = x[3] - x[1];
}

KERNELSERVE_INLINE void from_positions(const Vector (&x)[4], Vector (&to)[2]) {
  to[0] = x[0] + x[1] + x[2];
  to[1] = x[1] - x[2] + x[3];
}

// Transforms down the columns of get(row, column), and then along the rows into put().
template <Index kFrom, Index kTo, void (&transform)(const Vector (&)[kFrom], Vector (&)[kTo]),
          class Get, class Put>
KERNELSERVE_INLINE void along_both_axes(const Get& get, const Put& put) {
  Vector halfway[kTo][kFrom], from[kFrom], to[kTo];
#pragma GCC unroll 6
  for (Index column = 0; column < kFrom; ++column) {
#pragma GCC unroll 6
    for (Index row = 0; row < kFrom; ++row) from[row] = get(row, column);
    transform(from, to);
#pragma GCC unroll 6
    for (Index row = 0; row < kTo; ++row) halfway[row][column] = to[row];
  }
#pragma GCC unroll 6
  for (Index row = 0; row < kTo; ++row) {
    transform(halfway[row], to);
#pragma GCC unroll 6
    for (Index column = 0; column < kTo; ++column) put(row, column, to[column]);
  }
}

template <Index kTile>
[[gnu::flatten]] void input(const float* const* pixels, Index channels, Rows<float> positions) {
  constexpr Index kSide = kTile + 2;
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = next + kLanes <= channels ? next : channels - kLanes;  // may overlap
    float* to = positions.data + channel;
    along_both_axes<kSide, kSide, to_positions>(
        [&](Index row, Index column) { return load(pixels[row * kSide + column] + channel); },
        [&](Index, Index, Vector values) {
          store(to, values);
          to += positions.stride;
        });
  }
}

template <Index kTile>
[[gnu::flatten]] bool output(Rows<const float> positions, Index channels, Rows<float> lines) {
  constexpr Index kSide = kTile + 2;
  Vector probes[kTile] = {};  // zero times anything but a finite number is NaN
  for (Index next = 0; next < channels; next += kLanes) {
    const Index channel = next + kLanes <= channels ? next : channels - kLanes;
    along_both_axes<kSide, kTile, from_positions>(
        [&](Index row, Index column) {
          return load(positions.data + (row * kSide + column) * positions.stride + channel);
        },
        [&](Index row, Index column, Vector values) {
          store(lines.data + row * lines.stride + column * channels + channel, values);
          probes[column] += values * 0.0f;
        });
  }
  for (Index column = 1; column < kTile; ++column) probes[0] += probes[column];
  float lanes[kLanes];
  store(lanes, probes[0]);
  return reduction(lanes, kLanes, 0, [](auto a, auto b) { return a + b; }) == 0;
}

}  // namespace winograd

constexpr WinogradMicrokernels kWinogradMicrokernels = {{winograd::input<2>, winograd::output<2>},
                                                        {winograd::input<4>, winograd::output<4>}};

}  // namespace
}  // namespace kernelserve
