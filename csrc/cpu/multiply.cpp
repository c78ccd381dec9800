#include <algorithm>

#include "cpu/simd.h"

namespace convtune {

template <class Real>
void multiply(const Real* a, Index rows, Index row_step, const Index* offsets, Index depth,
              const Real* b, Real* c, bool add) {
  constexpr int kWidth = kLanes<Real>;
  vectorised([=] {
    // Six rows fill the registers. Fewer than four leave the multipliers waiting.
    for (Index row = 0, count; row < rows; row += count) {
      count = rows - row == 8 ? 4 : std::min<Index>(6, rows - row);
      with_constant<6>(count, [&]<int Height>() __attribute__((always_inline)) {
        Vector<Real> sums[Height][2] = {};
        const Real* first = a + row * row_step;
        for (Index d = 0; d < depth; ++d) {
          const Vector<Real> left = load(b + 2 * d * kWidth),
                             right = load(b + (2 * d + 1) * kWidth);
#pragma GCC unroll 6
          for (int r = 0; r < Height; ++r) {
            const Real factor = (first + r * row_step)[offsets[d]];
            sums[r][0] += factor * left;
            sums[r][1] += factor * right;
          }
        }
#pragma GCC unroll 12
        for (int i = 0; i < 2 * Height; ++i) {
          Real* to = c + (2 * row + i) * kWidth;
          store(to, add ? load(to) + sums[i / 2][i % 2] : sums[i / 2][i % 2]);
        }
      });
    }
  });
}

template void multiply(const float*, Index, Index, const Index*, Index, const float*, float*, bool);
template void multiply(const double*, Index, Index, const Index*, Index, const double*, double*,
                       bool);

}  // namespace convtune
