#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace convtune {

// Eight lines of floats, seen as a line of vectors. Lines from `lanes` on read as zero.
struct Lines {
  float* data;
  Index lanes, lane_step, step;
};

using Four [[gnu::vector_size(16), gnu::aligned(4)]] = float;

// Transposes the two 4x4 blocks that the lower and the upper halves form.
inline void transpose_halves(Floats (&v)[4]) {
  const Floats a = __builtin_shufflevector(v[0], v[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Floats b = __builtin_shufflevector(v[0], v[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Floats c = __builtin_shufflevector(v[2], v[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Floats d = __builtin_shufflevector(v[2], v[3], 2, 10, 3, 11, 6, 14, 7, 15);
  v[0] = __builtin_shufflevector(a, c, 0, 1, 8, 9, 4, 5, 12, 13);
  v[1] = __builtin_shufflevector(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
  v[2] = __builtin_shufflevector(b, d, 0, 1, 8, 9, 4, 5, 12, 13);
  v[3] = __builtin_shufflevector(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

inline Four& four(const Lines& lines, Index lane, Index at) {
  return *reinterpret_cast<Four*>(lines.data + lane * lines.lane_step + at);
}

[[gnu::always_inline]] inline Floats read_halves(const Lines& lines, Index lane, Index at) {
  return __builtin_shufflevector(four(lines, lane, at), four(lines, lane + 4, at), 0, 1, 2, 3, 4, 5,
                                 6, 7);
}

inline void read_lines(const Lines from, Index count, Floats* to, Index to_step) {
  if (from.lanes >= 8 && from.step == 1 && count >= 4) {
    for (Index next = 0; next < count; next += 4) {
      const Index at = std::min(next, count - 4);
      Floats v[4];
      for (int i = 0; i < 4; ++i) v[i] = read_halves(from, i, at);
      transpose_halves(v);
      for (int i = 0; i < 4; ++i) to[(at + i) * to_step] = v[i];
    }
  } else if (from.lanes >= 8 && from.lane_step == 1) {
    for (Index at = 0; at < count; ++at) to[at * to_step] = load(from.data + at * from.step);
  } else {
    for (Index at = 0; at < count; ++at) {
      for (int lane = 0; lane < 8; ++lane) {
        to[at * to_step][lane] =
            lane < from.lanes ? from.data[lane * from.lane_step + at * from.step] : 0;
      }
    }
  }
}

inline void write_lines(const Lines to, Index count, const Floats* from, Index from_step,
                        bool add) {
  Index done = 0;
  if (to.lanes >= 8 && to.step == 1 && count >= 4) {
    // The last four may overlap those before, unless that would add twice.
    for (; done + (add ? 3 : 0) < count; done += 4) {
      const Index at = std::min(done, count - 4);
      Floats v[4];
      for (int i = 0; i < 4; ++i) v[i] = from[(at + i) * from_step];
      transpose_halves(v);
      for (int i = 0; i < 4; ++i) {
        if (add) v[i] += read_halves(to, i, at);
        four(to, i, at) = __builtin_shufflevector(v[i], v[i], 0, 1, 2, 3);
        four(to, i + 4, at) = __builtin_shufflevector(v[i], v[i], 4, 5, 6, 7);
      }
    }
  } else if (to.lanes >= 8 && to.lane_step == 1) {
    for (; done < count; ++done) {
      float* at = to.data + done * to.step;
      store(at, add ? load(at) + from[done * from_step] : from[done * from_step]);
    }
  }
  for (; done < count; ++done) {
    for (Index lane = 0; lane < std::min<Index>(to.lanes, 8); ++lane) {
      float& at = to.data[lane * to.lane_step + done * to.step];
      at = add ? at + from[done * from_step][lane] : from[done * from_step][lane];
    }
  }
}

}  // namespace convtune
