#include "sim/kernels.h"

#include <tuple>
#include <utility>

#include "core/portable/element.h"
#include "sim/fibers.h"

namespace sim {
namespace {

// Kernels run one at a time, so that what a block shares can be plain static data.
std::mutex kernel_mutex;
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

// The allocation behind each base pointer that the running kernel has used.
auto& bases = *new std::vector<std::pair<const char*, Range>>;
bool strayed = false;

// No exception may leave a fiber, so a stray access is dropped, and reported after the launch.
inline bool permitted(const char* data, convtune::DType dtype, convtune::Index at) {
  auto base = bases.begin();
  while (base != bases.end() && base->first != data) ++base;
  if (base == bases.end()) base = bases.emplace(base, data, allocation_at(data));
  const auto bytes = convtune::element_bytes(dtype);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) + at * bytes;
  if (address >= base->second.begin && address + bytes <= base->second.end) return true;
  strayed = true;
  return false;
}

}  // namespace
}  // namespace sim

namespace convtune {

using sim::blockIdx, sim::gridDim, sim::threadIdx;

inline Bits checked_load(const char* data, DType dtype, Index at) {
  return sim::permitted(data, dtype, at) ? load_bits(data, dtype, at) : 0;
}

inline void checked_store(char* data, DType dtype, Index at, Bits bits) {
  if (sim::permitted(data, dtype, at)) store_bits(data, dtype, at, bits);
}

}  // namespace convtune

// Kernels reach every tensor element through these two, so each real access is checked.
#define load_bits checked_load
#define store_bits checked_store
#define __global__
#define __shared__ static
#define __syncthreads sim::barrier
#include "cuda/kernels/check.cu"
#include "cuda/kernels/transfer.cu"

namespace sim {
namespace {

using namespace convtune;

void check_view(const char* what, const View& view, int device) {
  Index last = 0;
  for (int axis = 0; axis < kAxes; ++axis) last += (view.sizes[axis] - 1) * view.strides[axis];
  const Index bytes = element_bytes(view.dtype);
  require_memory(what, view.data, (last + 1) * bytes, bytes, device);
}

// One `check` and one `pretend` for each kernel signature. `pretend` stands in for the kernel when
// arithmetic is skipped, and makes every result look right.
void check(int device, Grid, const Transfer& transfer, const Tiling&) {
  check_view("the transfer's destination", transfer.to, device);
  if (transfer.op != TransferOp::zero) check_view("the transfer's source", transfer.from, device);
}

void check(int device, Grid, const char* data, DType dtype, Index count, Index* position) {
  require_memory("the data", data, count * element_bytes(dtype), element_bytes(dtype), device);
  require_memory("the position", position, sizeof(Index), alignof(Index), device);
}

void check(int device, Grid grid, const Convolution& convolution, Sample* samples) {
  check_view("x", convolution.x, device);
  check_view("w", convolution.w, device);
  check_view("y", convolution.y, device);
  require_memory("the probe", samples, grid.blocks * sizeof(Sample), alignof(Sample), device);
}

void pretend(Grid, const Transfer&, const Tiling&) {}

void pretend(Grid, const char*, DType, Index, Index*) {}

void pretend(Grid grid, const Convolution& convolution, Sample* samples) {
  for (unsigned i = 0; i < grid.blocks; ++i) {
    samples[i].sums = {1, 1, 1};
    samples[i].found = encode(1.0, result_of(convolution).dtype);
  }
}

void run_grid(Grid grid, const std::function<void()>& body) {
  const std::lock_guard lock(kernel_mutex);
  bases.clear();
  strayed = false;
  gridDim.x = grid.blocks;
  for (blockIdx.x = 0; blockIdx.x < grid.blocks; ++blockIdx.x) {
    run_block(grid.threads, &threadIdx.x, body);
  }
  require(!strayed, "the kernel reached outside an allocation");
}

template <class... Parameters>
auto binder(void (*kernel)(Parameters...)) {
  return [=](int device, Grid grid, void** pointers) {
    const auto arguments = [&]<size_t... I>(std::index_sequence<I...>) {
      return std::tuple<Parameters...>(*static_cast<Parameters*>(pointers[I])...);
    }(std::index_sequence_for<Parameters...>());
    return Work{[=] { std::apply([&](auto&... a) { check(device, grid, a...); }, arguments); },
                [=] {
                  if (!skipping_arithmetic()) {
                    return run_grid(grid, [&] { std::apply(kernel, arguments); });
                  }
                  std::apply([&](auto&... a) { pretend(grid, a...); }, arguments);
                }};
  };
}

}  // namespace

struct Kernel {
  std::string name;
  std::function<Work(int device, Grid grid, void** arguments)> bind;
};

const Kernel& find_kernel(const std::string& name) {
  static const auto& kernels = *new std::vector<Kernel>{
      {"transfer_rows", binder(transfer_rows)},
      {"transfer_transposed", binder(transfer_transposed)},
      {"find_non_finite", binder(find_non_finite)},
      {"answer_samples", binder(answer_samples)},
  };
  for (const Kernel& kernel : kernels) {
    if (kernel.name == name) return kernel;
  }
  throw Violation{concat("there is no kernel named ", name)};
}

void launch(const Kernel& kernel, Grid grid, void** arguments, std::shared_ptr<Stream> stream) {
  require(grid.threads == kThreads, "the kernels need blocks of ", kThreads, " threads");
  Work work = kernel.bind(stream->device, grid, arguments);
  submit(*stream, {work.check, [&kernel, stream, run = work.run] {
                     ++Locked()->session.launches[kernel.name];
                     charge_launch(*stream);
                     run();
                   }});
}

}  // namespace sim
