#include "cpu/host_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>

namespace convtune {
namespace {

// Holds a mapping's length, and keeps what follows aligned.
constexpr Index kHeaderBytes = 256;

class SteadyStopwatch : public Stopwatch {
 public:
  void start() override { start_ = std::chrono::steady_clock::now(); }
  double seconds() override {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_;
};

// The number after `label` in a file, or its first number if there is no label. -1 if none.
Index read_number(const char* path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  Index number = 0;
  return file >> number ? number : -1;
}

}  // namespace

// Mapped directly, because malloc may keep what is freed.
char* HostDevice::allocate(int64_t bytes) {
  const size_t length = bytes + kHeaderBytes;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  *static_cast<size_t*>(mapping) = length;
  return static_cast<char*>(mapping) + kHeaderBytes;
}

void HostDevice::free(char* data) noexcept {
  void* mapping = data - kHeaderBytes;
  munmap(mapping, *static_cast<size_t*>(mapping));
}

Index HostDevice::free_bytes() {
  const Index available_kib = read_number("/proc/meminfo", "MemAvailable:");
  Index bytes =
      available_kib >= 0 ? available_kib << 10 : sysconf(_SC_AVPHYS_PAGES) * getpagesize();
  // A container is killed at its own limit, whatever the machine has free.
  if (const Index limit = read_number("/sys/fs/cgroup/memory.max"); limit >= 0) {
    bytes = std::min(bytes, limit - read_number("/sys/fs/cgroup/memory.stat", "anon"));
  }
  return std::max<Index>(bytes, 0);
}

Index HostDevice::total_bytes() { return sysconf(_SC_PHYS_PAGES) * getpagesize(); }

std::unique_ptr<Stopwatch> HostDevice::stopwatch(Stream) {
  return std::make_unique<SteadyStopwatch>();
}

void HostDevice::transfer(const Transfer& t, Stream) {
  const Index* sizes = t.to.sizes;
  for (Index plane = 0; plane < sizes[0] * sizes[1] * sizes[2]; ++plane) {
    const PlaneOffsets at = plane_offsets(t, plane);
    for (Index row = 0; row < sizes[3]; ++row) {
      for (Index column = 0; column < sizes[4]; ++column) {
        deliver(t, at.to + row * t.to.strides[3] + column * t.to.strides[4],
                fetch(t, at.from + row * t.from.strides[3] + column * t.from.strides[4]));
      }
    }
  }
}

void HostDevice::poison(char* data, Index bytes, Stream) {
  std::fill_n(reinterpret_cast<unsigned short*>(data), bytes / 2, kPoison);
}

void HostDevice::download(void* host, const char* data, Index bytes, Stream) {
  std::memcpy(host, data, bytes);
}

Index HostDevice::find_non_finite(const char* data, DType dtype, Index count, char*, Stream) {
  const Bits mask = exponent_mask(dtype);
  for (Index at = 0; at < count; ++at) {
    if ((load_bits(data, dtype, at) & mask) == mask) return at;
  }
  return -1;
}

void HostDevice::answer(const Convolution& convolution, std::span<Sample> samples, char*, Stream) {
  const View& result = result_of(convolution);
  for (Sample& sample : samples) {
    sample.sums = direct_sum(convolution, sample.at, {0, 1, 0, 1});
    sample.found = load_bits(result.data, result.dtype, offset_of(result, sample.at));
  }
}

}  // namespace convtune
