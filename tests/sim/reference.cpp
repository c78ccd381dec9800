#include "sim/reference.h"

#include <algorithm>
#include <cmath>

#include "cuda/api.h"

namespace sim {
namespace {

using namespace convtune;
using Five = std::array<int64_t, 5>;

// A 16-bit floating-point format, converted by its definition.
class Narrow {
 public:
  explicit Narrow(int fraction_bits)
      : fraction_bits_(fraction_bits),
        one_(1 << fraction_bits),
        infinity_(0x8000 - one_),
        least_exponent_(2 - (1 << (14 - fraction_bits))) {
    for (int bits = 0; bits < 0x8000; ++bits) {
      const int field = bits / one_, significand = bits % one_ + (field ? one_ : 0);
      const int exponent = least_exponent_ + std::max(field - 1, 0) - fraction_bits;
      magnitudes_[bits] = bits > infinity_    ? NAN
                          : bits == infinity_ ? INFINITY
                                              : std::ldexp(significand, exponent);
    }
  }

  double decode(uint16_t bits) const {
    return bits & 0x8000 ? -magnitudes_[bits & 0x7fff] : magnitudes_[bits];
  }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity_;
    const int exponent = std::max(std::ilogb(value), least_exponent_);
    const int significand = int(std::rint(std::ldexp(std::abs(value), fraction_bits_ - exponent)));
    return sign | std::min((exponent - least_exponent_) * one_ + significand, infinity_);
  }

 private:
  int fraction_bits_, one_, infinity_, least_exponent_;
  float magnitudes_[0x8000];
};

const Narrow kHalf(10), kBfloat(7);

double load(const char* data, int type, int64_t at) {
  if (type == CUDNN_DATA_FLOAT) return reinterpret_cast<const float*>(data)[at];
  if (type == CUDNN_DATA_DOUBLE) return reinterpret_cast<const double*>(data)[at];
  return (type == CUDNN_DATA_HALF ? kHalf : kBfloat)
      .decode(reinterpret_cast<const uint16_t*>(data)[at]);
}

void store(char* data, int type, int64_t at, double value) {
  if (type == CUDNN_DATA_FLOAT) {
    reinterpret_cast<float*>(data)[at] = float(value);
  } else if (type == CUDNN_DATA_DOUBLE) {
    reinterpret_cast<double*>(data)[at] = value;
  } else {
    reinterpret_cast<uint16_t*>(data)[at] =
        (type == CUDNN_DATA_HALF ? kHalf : kBfloat).encode(value);
  }
}

// Gives a tensor's or a geometry's values all three spatial axes.
Five widened(Numbers values, size_t leading, int64_t filler) {
  values.insert(values.begin() + leading, leading + 3 - values.size(), filler);
  Five five{};
  std::ranges::copy(values, five.end() - values.size());
  return five;
}

// A float64 copy of a tensor, with the axis that the inner loop runs along last.
struct Packed {
  Five sizes, strides, steps;
  std::vector<double> values;

  Packed(const Tensor& tensor, const std::array<int, 5>& fastest_first)
      : sizes(widened(tensor.sizes, 2, 1)),
        strides(widened(tensor.strides, 2, 0)),
        values(tensor.elements()) {
    int64_t step = 1;
    for (int axis : fastest_first) {
      steps[axis] = step;
      step *= sizes[axis];
    }
  }

  // Calls visit(index, offset in the tensor, the copy's element).
  template <class Visit>
  void each(Visit visit) {
    Five at{};
    do {
      int64_t there = 0, here = 0;
      for (int axis = 0; axis < 5; ++axis) {
        there += at[axis] * strides[axis];
        here += at[axis] * steps[axis];
      }
      visit(at, there, values[here]);
    } while (advance(at, sizes, 0));
  }

  // Steps through the axes from `first` on, and says whether any index is left.
  static bool advance(Five& at, const Five& sizes, int first) {
    for (int axis = 4; axis >= first; --axis) {
      if (++at[axis] < sizes[axis]) return true;
      at[axis] = 0;
    }
    return false;
  }
};

// All the products between one position of x, one tap of w and one position of y.
void multiply(Direction direction, double* x, double* w, double* y, int64_t groups, int64_t inputs,
              int64_t outputs) {
  for (int64_t group = 0; group < groups; ++group, x += inputs, y += outputs) {
    for (int64_t c = 0; c < inputs; ++c) {
      double* filters = w + (c * groups + group) * outputs;
      if (direction == kBackwardData) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t k = 0; k < outputs; ++k) sum += filters[k] * y[k];
        x[c] += sum;
      } else {
        double* to = direction == kForward ? y : filters;
        const double *from = direction == kForward ? filters : y, factor = x[c];
#pragma omp simd
        for (int64_t k = 0; k < outputs; ++k) to[k] += factor * from[k];
      }
    }
  }
}

void accumulate(const Operation& operation, Packed& x, Packed& w, Packed& y) {
  const Five stride = widened(operation.stride, 0, 1), dilation = widened(operation.dilation, 0, 1),
             padding = widened(operation.pre_padding, 0, 0);
  const int64_t inputs = w.sizes[1], groups = x.sizes[1] / inputs, outputs = w.sizes[0] / groups;
  for (int64_t sample = 0; sample < x.sizes[0]; ++sample) {
    Five position{}, tap{};
    do {
      do {
        int64_t x_at = sample * x.steps[0], w_at = 0, y_at = sample * y.steps[0];
        bool inside = true;
        for (int axis = 2; axis < 5; ++axis) {
          const int64_t at =
              position[axis] * stride[axis] + tap[axis] * dilation[axis] - padding[axis];
          inside &= at >= 0 && at < x.sizes[axis];
          x_at += at * x.steps[axis];
          w_at += tap[axis] * w.steps[axis];
          y_at += position[axis] * y.steps[axis];
        }
        if (!inside) continue;
        multiply(operation.direction, &x.values[x_at], &w.values[w_at], &y.values[y_at], groups,
                 inputs, outputs);
      } while (Packed::advance(tap, w.sizes, 2));
    } while (Packed::advance(position, y.sizes, 2));
  }
}

// Moves up to four central rows by the size of a typical element. A 1-D result has only columns.
void spoil_band(Packed& result) {
  double squares = 0;
  for (double value : result.values) squares += value * value;
  const double typical = std::sqrt(squares / double(result.values.size()));
  const int axis = result.sizes[3] > 1 ? 3 : 4;
  const int64_t rows = std::clamp<int64_t>(result.sizes[axis] / 3, 1, 4);
  const int64_t first = (result.sizes[axis] - rows) / 2;
  result.each([&](const Five& at, int64_t, double& value) {
    if (at[axis] >= first && at[axis] < first + rows) value += typical;
  });
}

}  // namespace

int64_t Tensor::elements() const {
  int64_t product = 1;
  for (int64_t size : sizes) product *= size;
  return product;
}

size_t Tensor::span_bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  return (last + 1) * (data_type == CUDNN_DATA_DOUBLE ? 8 : data_type == CUDNN_DATA_FLOAT ? 4 : 2);
}

void convolve(const Operation& operation, const std::array<char*, 3>& data, Fault fault) {
  const auto& tensors = operation.tensors;
  Packed packed[] = {
      {tensors[0], {1, 4, 3, 2, 0}}, {tensors[1], {0, 1, 4, 3, 2}}, {tensors[2], {1, 4, 3, 2, 0}}};
  const int out = operation.direction;
  for (int i = 0; i < 3; ++i) {
    if (i == out) continue;
    packed[i].each([&](const Five&, int64_t at, double& value) {
      value = load(data[i], tensors[i].data_type, at);
    });
  }
  accumulate(operation, packed[0], packed[1], packed[2]);

  if (fault == Fault::wrong_band) spoil_band(packed[out]);
  const double alpha = operation.alpha * (fault == Fault::wrong ? 1.2 : 1);
  const int type = tensors[out].data_type;
  // Counted from the middle element, so that even the smallest result loses one.
  int64_t number = -tensors[out].elements() / 2;
  packed[out].each([&](const Five&, int64_t at, double value) {
    if (fault == Fault::unwritten && number++ % 97 == 0) return;
    const double kept = operation.beta == 0 ? 0 : operation.beta * load(data[out], type, at);
    store(data[out], type, at, alpha * value + kept);
  });
}

}  // namespace sim
