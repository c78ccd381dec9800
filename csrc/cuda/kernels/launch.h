// What the kernels and the code that launches them must agree on.
#pragma once

#include "core/portable/transfer.h"

namespace convtune {

// Every kernel runs in one-dimensional blocks of this size.
constexpr int kThreads = 256;
constexpr int kWarp = 32;

// A block moves one tile of a plane at a time.
constexpr int kRowTileElements = 8 * kThreads;
constexpr int kTransposeTileElements = kWarp * kWarp;

struct Tiling {
  // A tile is 1 << width_log2 columns wide.
  int width_log2, height;
  Index across, down, count;
};

}  // namespace convtune
