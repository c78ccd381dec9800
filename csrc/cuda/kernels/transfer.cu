// Strided copy, accumulate and zero-fill. Neighbouring threads touch neighbouring elements on both
// sides, and 64-bit division is paid once a tile.
#include "cuda/kernels/launch.h"

namespace convtune {

struct Tile {
  Index to, from, rows, columns;
};

inline Tile locate(const Transfer& t, const Tiling& tiling, Index number) {
  const Index column = number % tiling.across << tiling.width_log2;
  const Index row = number / tiling.across % tiling.down * tiling.height;
  const PlaneOffsets plane = plane_offsets(t, number / tiling.across / tiling.down);
  return {plane.to + row * t.to.strides[3] + column * t.to.strides[4],
          plane.from + row * t.from.strides[3] + column * t.from.strides[4], t.to.sizes[3] - row,
          t.to.sizes[4] - column};
}

extern "C" __global__ void transfer_rows(const Transfer t, const Tiling tiling) {
  constexpr int kEach = kRowTileElements / kThreads;
  for (Index number = blockIdx.x; number < tiling.count; number += gridDim.x) {
    const Tile tile = locate(t, tiling, number);
    // All loads come before the first store, so that they are in flight together.
    Bits fetched[kEach];
    for (int i = 0; i < kEach; ++i) {
      const int at = i * kThreads + int(threadIdx.x);
      const int row = at >> tiling.width_log2, column = at - (row << tiling.width_log2);
      if (row >= tile.rows || column >= tile.columns) continue;
      fetched[i] = fetch(t, tile.from + row * t.from.strides[3] + column * t.from.strides[4]);
    }
    for (int i = 0; i < kEach; ++i) {
      const int at = i * kThreads + int(threadIdx.x);
      const int row = at >> tiling.width_log2, column = at - (row << tiling.width_log2);
      if (row >= tile.rows || column >= tile.columns) continue;
      deliver(t, tile.to + row * t.to.strides[3] + column * t.to.strides[4], fetched[i]);
    }
  }
}

extern "C" __global__ void transfer_transposed(const Transfer t, const Tiling tiling) {
  // The extra column spreads a column's elements over the banks.
  __shared__ Bits held[kWarp][kWarp + 1];
  const int lane = int(threadIdx.x) % kWarp, warp = int(threadIdx.x) / kWarp;
  for (Index number = blockIdx.x; number < tiling.count; number += gridDim.x) {
    const Tile tile = locate(t, tiling, number);
    for (int column = warp; column < kWarp; column += kThreads / kWarp) {
      if (lane >= tile.rows || column >= tile.columns) continue;
      held[column][lane] =
          fetch(t, tile.from + lane * t.from.strides[3] + column * t.from.strides[4]);
    }
    __syncthreads();
    for (int row = warp; row < kWarp; row += kThreads / kWarp) {
      if (row >= tile.rows || lane >= tile.columns) continue;
      deliver(t, tile.to + row * t.to.strides[3] + lane * t.to.strides[4], held[lane][row]);
    }
    __syncthreads();
  }
}

}  // namespace convtune
