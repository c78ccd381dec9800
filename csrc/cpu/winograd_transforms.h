// The one-dimensional transforms of F(4, 3), on the points 0, a, -a, b, -b and infinity.
#pragma once

#include "cpu/simd.h"

namespace convtune::winograd {

// Much less error than the usual 1 and 2, and every product of them below is exact in a float.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

// The divisors of Lagrange's formula go with the filter, the operand of three elements.
template <int N>
constexpr float kScale[3] = {N == 3 ? 1 / (kAA * kBB) : 1, N == 3 ? 0.5f / (kAA * (kAA - kBB)) : 1,
                             N == 3 ? 0.5f / (kBB * (kBB - kAA)) : 1};

// Six inputs to six points. May work in place.
inline void spread(const Floats* from, Index step, Floats* to, Index to_step) {
  Floats d[6];
  for (int i = 0; i < 6; ++i) d[i] = from[i * step];
  const Floats even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Floats even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  to[0] = even_a - kAA * (d[2] - kBB * d[0]);
  to[to_step] = even_a + kA * odd_a;
  to[2 * to_step] = even_a - kA * odd_a;
  to[3 * to_step] = even_b + kB * odd_b;
  to[4 * to_step] = even_b - kB * odd_b;
  to[5 * to_step] = d[5] - kBB * d[3] - kAA * odd_a;
}

// A polynomial of N coefficients at the six points. May work in place.
template <int N>
inline void evaluate(const Floats* from, Index step, Floats* to, Index to_step) {
  Floats d[N];
  for (int i = 0; i < N; ++i) d[i] = from[i * step];
  to[0] = kScale<N>[0] * d[0];
  for (int pair = 1; pair <= 2; ++pair) {
    const float p = pair == 1 ? kA : kB;
    const Floats even = kScale<N>[pair] * (d[0] + p* p* d[2]);
    const Floats odd = N == 4 ? d[1] + p * p * d[N - 1] : d[1];
    to[(2 * pair - 1) * to_step] = even + kScale<N>[pair] * p * odd;
    to[2 * pair * to_step] = even - kScale<N>[pair] * p * odd;
  }
  to[5 * to_step] = d[N - 1];
}

// The transpose of `evaluate`: six points to N results. May work in place.
template <int N>
inline void combine(const Floats* from, Index step, Floats* to, Index to_step) {
  Floats m[6];
  for (int i = 0; i < 6; ++i) m[i] = from[i * step];
  const Floats even_a = kScale<N>[1] * (m[1] + m[2]), odd_a = kScale<N>[1] * (m[1] - m[2]);
  const Floats even_b = kScale<N>[2] * (m[3] + m[4]), odd_b = kScale<N>[2] * (m[3] - m[4]);
  to[0] = kScale<N>[0] * m[0] + even_a + even_b;
  to[to_step] = kA * odd_a + kB * odd_b;
  if constexpr (N == 3) {
    to[2 * to_step] = m[5] + kAA * even_a + kBB * even_b;
  } else {
    to[2 * to_step] = kAA * even_a + kBB * even_b;
    to[3 * to_step] = m[5] + kAA * kA * odd_a + kBB * kB * odd_b;
  }
}

}  // namespace convtune::winograd
