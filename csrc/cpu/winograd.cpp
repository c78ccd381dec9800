// Lanes hold channels. A worker transforms a block of tiles, then meets it with weights that it
// transforms a few at a time, so that nothing as large as a transformed operand ever exists.
#include "cpu/winograd.h"

#include <utility>

#include "cpu/lines.h"
#include "cpu/threads.h"
#include "cpu/winograd_transforms.h"

namespace convtune {
namespace {

using namespace winograd;

constexpr Index kPoints = 36;
constexpr Index kPanel = 16;  // Channels side by side: the width of `multiply`.
constexpr Index kChunk = 64;  // Channels whose weights are transformed together.
constexpr Index kRun = 14;    // Tiles of a row that are transformed together.
constexpr Index kStrip = 4 * kRun + 2;
constexpr Index kFewestTiles = 24, kMostTiles = 96;
constexpr Index kMostSlice = 256;
// Blocks shrink to keep all workers together within this.
constexpr Index kScratchGoalBytes = 24 << 20;

// Transformed operands are [panel][point][row][kPanel]. The spare row spreads points over cache
// sets.
struct Panels {
  Floats* data;
  Index rows;

  Index point_step() const { return 2 * (rows | 1); }
  Index vectors(Index channels) const {
    return ceil_div(channels, kPanel) * kPoints * point_step();
  }
  Floats* at(Index channel, Index row) const {
    return data + channel / kPanel * kPoints * point_step() + 2 * row + channel / 8 % 2;
  }
  float* matrix(Index channel, Index point) const {
    return reinterpret_cast<float*>(at(channel, 0) + point * point_step());
  }
};

// Some channels of x or y, and where in it the first tile starts.
struct Image {
  const Tensor& tensor;
  float* data;
  Index channels, top = 0, left = 0;

  Lines lines(Index sample, Index channel, Index row, Index column) const {
    const Dims& s = tensor.strides;
    if (channel >= channels) return {data, 0, 0, 0};
    return {data + sample * s[0] + channel * s[1] + row * s[3] + column * s[4], channels - channel,
            s[1], s[4]};
  }
};

// Up to kPanel by kChunk filters. Lanes run along one channel axis and rows along the other.
struct Filters {
  float* data;
  Index lanes, lane_step, rows, row_step, tap_step;

  // Calls move(lines, count, first, step) to cover the places of [row][tap] for eight lanes.
  template <class Move>
  void each_line(Index lane, const Move& move) const {
    float* first = lane < lanes ? data + lane * lane_step : data;
    const auto lines = [&](Index at, Index step) {
      return Lines{first + at, lanes - lane, lane_step, step};
    };
    if (row_step == 9 * tap_step) return move(lines(0, tap_step), 9 * rows, 0, 1);
    if (tap_step == 1) {
      for (Index row = 0; row < rows; ++row) move(lines(row * row_step, 1), 9, 9 * row, 1);
    } else {
      for (Index tap = 0; tap < 9; ++tap) move(lines(tap * tap_step, row_step), rows, tap, 9);
    }
  }
};

// Numbers the tiles by sample, row and column, and holds some of them.
struct Tiles {
  Index down, across, first, count;

  // Calls body(sample, row, column, length, place in the block) for each run of tiles.
  template <class Body>
  void each_run(const Body& body) const {
    for (Index done = 0, length; done < count; done += length) {
      const Index line = (first + done) / across, column = (first + done) % across;
      length = std::min({kRun, count - done, across - column});
      body(line / down, 4 * (line % down), 4 * column, length, done);
    }
  }
};

// Size is 6 for the operand that filters slide over, and 4 for the gradient of the result.
template <int Size>
void transform_tiles(const Image& image, const Tiles& tiles, const Panels to) {
  const auto transform = [](auto... arguments) {
    Size == 6 ? spread(arguments...) : evaluate<4>(arguments...);
  };
  const Dims& sizes = image.tensor.sizes;
  vectorised([&] {
    Floats strip[6 * kStrip];
    for (Index channel = 0; channel < round_up(image.channels, kPanel); channel += 8) {
      tiles.each_run([&](Index sample, Index top, Index left, Index length, Index place) {
        top += image.top, left += image.left;
        const Index width = 4 * length + Size - 4;
        const Index begin = std::clamp<Index>(-left, 0, width);
        const Index end = std::clamp(sizes[4] - left, begin, width);
        for (Index i = 0; i < Size; ++i) {
          Floats* row = strip + i * kStrip;
          const bool inside = top + i >= 0 && top + i < sizes[3] && begin < end;
          if (inside) {
            read_lines(image.lines(sample, channel, top + i, left + begin), end - begin,
                       row + begin, 1);
          }
          for (Index j = 0; j < begin; ++j) row[j] = Floats{};
          for (Index j = inside ? end : begin; j < width; ++j) row[j] = Floats{};
        }
        for (Index j = 0; j < width; ++j) transform(strip + j, kStrip, strip + j, kStrip);
        for (Index i = 0; i < 6; ++i) {
          Floats* row = to.at(channel, place) + 6 * i * to.point_step();
          for (Index t = 0; t < length; ++t) {
            transform(strip + i * kStrip + 4 * t, 1, row + 2 * t, to.point_step());
          }
        }
      });
    }
  });
}

void restore_tiles(const Panels from, const Tiles& tiles, const Image& image) {
  const Dims& sizes = image.tensor.sizes;
  vectorised([&] {
    Floats strip[6 * kStrip];
    for (Index channel = 0; channel < image.channels; channel += 8) {
      tiles.each_run([&](Index sample, Index top, Index left, Index length, Index place) {
        for (Index i = 0; i < 6; ++i) {
          const Floats* row = from.at(channel, place) + 6 * i * from.point_step();
          for (Index t = 0; t < length; ++t) {
            combine<4>(row + 2 * t, from.point_step(), strip + i * kStrip + 4 * t, 1);
          }
        }
        const Index width = std::min(4 * length, sizes[4] - left);
        for (Index j = 0; j < width; ++j) combine<4>(strip + j, kStrip, strip + j, kStrip);
        for (Index i = 0; i < 4 && top + i < sizes[3]; ++i) {
          write_lines(image.lines(sample, channel, top + i, left), width, strip + i * kStrip, 1,
                      false);
        }
      });
    }
  });
}

void transform_filters(const Filters& filters, bool flipped, const Panels to) {
  vectorised([&] {
    Floats taps[9 * kChunk], half[18];
    for (Index lane = 0; lane < kPanel; lane += 8) {
      filters.each_line(lane, [&](Lines lines, Index count, Index first, Index step) {
        read_lines(lines, count, taps + first, step);
      });
      for (Index row = 0, step = flipped ? -1 : 1; row < filters.rows; ++row) {
        const Floats* first = taps + 9 * row + (flipped ? 8 : 0);
        for (int j = 0; j < 3; ++j) evaluate<3>(first + j * step, 3 * step, half + j, 3);
        for (int i = 0; i < 6; ++i) {
          evaluate<3>(half + 3 * i, 1, to.at(lane, row) + 6 * i * to.point_step(), to.point_step());
        }
      }
    }
  });
}

void restore_filters(const Panels from, const Filters& filters, bool add) {
  vectorised([&] {
    Floats taps[9 * kChunk], half[18];
    for (Index lane = 0; lane < filters.lanes; lane += 8) {
      for (Index row = 0; row < filters.rows; ++row) {
        for (int i = 0; i < 6; ++i) {
          combine<3>(from.at(lane, row) + 6 * i * from.point_step(), from.point_step(),
                     half + 3 * i, 1);
        }
        for (int j = 0; j < 3; ++j) combine<3>(half + j, 3, taps + 9 * row + j, 3);
      }
      filters.each_line(lane, [&](Lines lines, Index count, Index first, Index step) {
        write_lines(lines, count, taps + first, step, add);
      });
    }
  });
}

// How the work is shared. Backward-data is a forward pass from y to x, with flipped filters.
struct Blocking {
  bool flipped, for_filter;
  Operand source, target;
  Index inputs, outputs;  // Channels in one group of the source and of the target.
  Index down, across, tiles;
  // An item of work has one slice of each, and one block of tiles or, for the filter, all in turn.
  Index input_slice, output_slice, block_tiles;
  Index items, workers, worker_vectors;

  Blocking(const Problem& p, Index threads)
      : flipped(p.direction == Direction::backward_data),
        for_filter(p.direction == Direction::backward_filter),
        source(flipped ? kY : kX),
        target(flipped ? kX : kY),
        inputs(p.tensors[source].sizes[1] / p.groups),
        outputs(p.tensors[target].sizes[1] / p.groups),
        down(ceil_div(p.tensors[target].sizes[3], 4)),
        across(ceil_div(p.tensors[target].sizes[4], 4)),
        tiles(p.x().sizes[0] * down * across) {
    const auto slice = [](Index channels, Index parts) {
      return round_up(ceil_div(channels, parts), kPanel);
    };
    input_slice = slice(inputs, for_filter ? ceil_div(inputs, kMostSlice) : 1);
    output_slice = slice(outputs, 1);
    const Index tile_bytes = kPoints * 4 * (input_slice + kPanel);
    const Index most =
        std::clamp(kScratchGoalBytes / threads / tile_bytes, kFewestTiles, kMostTiles);
    block_tiles = std::min(tiles, round_up(ceil_div(tiles, ceil_div(tiles, most)), 6));
    for (;;) {
      items = p.groups * ceil_div(inputs, input_slice) * ceil_div(outputs, output_slice) *
              (for_filter ? 1 : ceil_div(tiles, block_tiles));
      const bool balanced = 8 * items >= 7 * round_up(items, threads);
      Index& wider = for_filter && input_slice >= output_slice ? input_slice : output_slice;
      if (balanced || wider == kPanel) break;
      wider = slice(wider, 2);
    }
    workers = std::min(threads, items);
    worker_vectors = Panels{nullptr, kChunk}.vectors(kPanel) +
                     Panels{nullptr, block_tiles}.vectors(input_slice + kPanel);
  }
};

class Winograd : public Kernel {
 public:
  Winograd(Engine engine, const Problem& problem, const Blocking& blocking)
      : Kernel(std::move(engine)), problem_(problem), blocking_(blocking) {}

  void run(const Pointers& pointers, char* scratch, Stream) const override {
    parallel_for(blocking_.items, blocking_.workers, [&](Index item, Index worker) {
      run_item(pointers, item,
               reinterpret_cast<Floats*>(scratch) + worker * blocking_.worker_vectors);
    });
  }

 private:
  void run_item(const Pointers& pointers, Index item, Floats* scratch) const {
    const Blocking& b = blocking_;
    const auto take = [&](Index count, Index size) {
      const Index parts = ceil_div(count, size);
      return std::exchange(item, item / parts) % parts * size;
    };
    const Index first_output = take(b.outputs, b.output_slice);
    const Index first_input = take(b.inputs, b.input_slice);
    const Index group = take(problem_.groups, 1);
    const Index inputs = std::min(b.input_slice, b.inputs - first_input);
    const Index outputs = std::min(b.output_slice, b.outputs - first_output);

    const auto image = [&](Operand operand, Index channel, Index channels) {
      const Tensor& tensor = problem_.tensors[operand];
      float* data = reinterpret_cast<float*>(pointers[operand]);
      return Image{tensor, data + channel * tensor.strides[1], channels};
    };
    const auto target = [&](Index output, Index count) {
      return image(b.target, group * b.outputs + first_output + output, count);
    };
    Image source = image(b.source, group * b.inputs + first_input, inputs);
    source.top = b.flipped ? problem_.pre_padding[1] - 2 : -problem_.pre_padding[1];
    source.left = b.flipped ? problem_.pre_padding[2] - 2 : -problem_.pre_padding[2];
    const auto filters = [&](Index output, Index input) {
      const Tensor& w = problem_.w();
      const Index lane_step = w.strides[b.flipped], row_step = w.strides[!b.flipped];
      float* data = reinterpret_cast<float*>(pointers[kW]) +
                    group * (w.sizes[0] / problem_.groups) * w.strides[0] +
                    (first_output + output) * lane_step + (first_input + input) * row_step;
      return Filters{data,      std::min(kPanel, outputs - output),
                     lane_step, std::min(kChunk, inputs - input),
                     row_step,  w.strides[4]};
    };

    const Panels w{scratch, kChunk};
    const Panels x{w.data + w.vectors(kPanel), b.block_tiles};
    const Panels y{x.data + x.vectors(b.input_slice), b.block_tiles};
    // Where in x each term of a sum lies: sums run over tiles for the filter, else over channels.
    Index offsets[std::max(kMostTiles, kChunk)];
    for (Index i = 0; i < std::ssize(offsets); ++i) {
      offsets[i] = b.for_filter ? i * kPanel : 8 * x.vectors(i - i % kPanel) + i % kPanel;
    }

    for (Index first = item * b.block_tiles; first < b.tiles; first += b.block_tiles) {
      const Tiles tiles{b.down, b.across, first, std::min(b.block_tiles, b.tiles - first)};
      transform_tiles<6>(source, tiles, x);
      for (Index output = 0; output < outputs; output += kPanel) {
        const Image panel = target(output, std::min(kPanel, outputs - output));
        if (b.for_filter) transform_tiles<4>(panel, tiles, y);
        for (Index input = 0; input < inputs; input += kChunk) {
          const Filters some = filters(output, input);
          if (b.for_filter) {
            for (Index point = 0; point < kPoints; ++point) {
              for (Index row = 0; row < some.rows; row += kPanel) {
                multiply(x.matrix(input + row, point), kPanel, 1, offsets, tiles.count,
                         y.matrix(0, point), w.matrix(0, point) + row * kPanel, false);
              }
            }
            restore_filters(w, some, problem_.accumulate || first > 0);
          } else {
            transform_filters(some, b.flipped, w);
            for (Index point = 0; point < kPoints; ++point) {
              multiply(x.matrix(input, point), tiles.count, kPanel, offsets, some.rows,
                       w.matrix(0, point), y.matrix(0, point), input > 0);
            }
          }
        }
        if (!b.for_filter) restore_tiles(y, tiles, panel);
      }
      if (!b.for_filter) break;
    }
  }

  Problem problem_;
  Blocking blocking_;
};

}  // namespace

std::shared_ptr<const Kernel> make_winograd(const Problem& p) {
  const Dims& w = p.w().sizes;
  constexpr Spatial kOnes{1, 1, 1};
  if (p.dtype != DType::float32 || p.rank != 2 || w[3] != 3 || w[4] != 3 || p.stride != kOnes ||
      p.dilation != kOnes) {
    return nullptr;
  }
  const Blocking blocking(p, threads_for(p.multiplications() / 16));
  Engine engine{"winograd"};
  engine.scratch_bytes = blocking.workers * blocking.worker_vectors * Index(sizeof(Floats));
  engine.transform = true;
  const Index channels = std::min(blocking.inputs, blocking.outputs);
  // Small images waste most of each tile, and few tiles do not repay transforming the weights.
  const Index pixels = p.y().elements() / p.y().sizes[1];
  const bool wins = has_avx2() && channels >= 32 && pixels >= 256 && pixels >= 9 * blocking.tiles;
  engine.rank = wins ? 5 : 25;
  engine.last_resort = channels < 8 || pixels < 32;
  return std::make_shared<Winograd>(std::move(engine), p, blocking);
}

}  // namespace convtune
