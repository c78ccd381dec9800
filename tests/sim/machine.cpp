#include "sim/machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

// Never destroyed: convtune may still free memory while the process exits.
Machine& the_machine() {
  static Machine* machine = new Machine;
  return *machine;
}

constexpr uintptr_t kLegacyStream = 1, kPerThreadStream = 2;
// The driver promises no more alignment than this, so allocations get no more.
constexpr size_t kAllocationOffset = 256;
constexpr int kMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

}  // namespace

Locked::Locked() : machine_(the_machine()), lock_(machine_.mutex) {}

std::vector<int>& context_stack() {
  // A pointer, so that it outlasts the destructors that run as its thread ends.
  thread_local auto* stack = new std::vector<int>;
  return *stack;
}

int current_device() {
  require(!context_stack().empty(), "no context is current");
  return context_stack().back();
}

void require_context(int device, const char* owner) {
  require(current_device() == device, "wrong context: ", owner, " belongs to device ", device,
          ", but device ", current_device(), " is current");
}

uintptr_t allocate(size_t bytes) {
  const int device = current_device();
  require(bytes > 0, "cannot allocate 0 bytes");
  const Locked machine;
  Session& session = machine->session;
  const size_t capacity = session.capacity_bytes;
  if (bytes > capacity - std::min(capacity, machine->held_bytes)) return 0;
  void* pages = mmap(nullptr, kAllocationOffset + bytes, PROT_READ | PROT_WRITE, kMapping, -1, 0);
  if (pages == MAP_FAILED) return 0;
  const uintptr_t address = reinterpret_cast<uintptr_t>(pages) + kAllocationOffset;
  if (!session.skip_arithmetic) std::memset(reinterpret_cast<void*>(address), kDirt, bytes);
  machine->allocated[address] = {address, address + bytes, device};
  machine->held_bytes += bytes;
  session.peak_bytes = std::max(session.peak_bytes, machine->held_bytes);
  count("allocations");
  return address;
}

void release(uintptr_t address) {
  const Locked machine;
  require(machine->allocated.contains(address), "the address is not a live allocation");
  const Range range = machine->allocated.at(address);
  require_context(range.device, "the memory");
  // The addresses stay reserved, so that a stale pointer never lands in a later allocation.
  mmap(reinterpret_cast<void*>(address - kAllocationOffset),
       kAllocationOffset + range.end - address, PROT_NONE, kMapping | MAP_FIXED, -1, 0);
  machine->allocated.erase(address);
  machine->held_bytes -= range.end - address;
  count("frees");
}

Range allocation_at(const void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const Locked machine;
  if (auto after = machine->allocated.upper_bound(address); after != machine->allocated.begin()) {
    if (const Range& range = std::prev(after)->second; address < range.end) return range;
  }
  Range longest;
  for (const auto& [begin, range] : machine->registered) {
    if (begin > address) break;
    if (address < range.end && range.end > longest.end) longest = range;
  }
  return longest;
}

void require_memory(const char* what, const void* data, size_t bytes, size_t alignment,
                    int device) {
  if (bytes == 0) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const Range range = allocation_at(data);
  require(range.device != kNoDevice, what, " at ", data, " is outside every allocation");
  require(range.device == device, what, " is memory of device ", range.device, ", used on device ",
          device);
  require(bytes <= range.end - address, what, " needs ", bytes, " bytes, but its allocation has ",
          range.end - address, " left");
  require(address % alignment == 0, what, " at ", data, " is not aligned to ", alignment, " bytes");
}

std::shared_ptr<Stream> find_stream(void* handle) {
  const auto key = reinterpret_cast<uintptr_t>(handle);
  const int device = current_device();
  const Locked machine;
  if (key <= kPerThreadStream) {
    static auto* legacy = new std::shared_ptr<Stream>[kDevices];
    thread_local std::shared_ptr<Stream> per_thread[kDevices];
    std::shared_ptr<Stream>& stream = (key <= kLegacyStream ? legacy : per_thread)[device];
    if (!stream) stream = machine->new_stream(device);
    return stream;
  }
  const auto found = machine->streams.find(key);
  require(found != machine->streams.end(), "stream ", key, " does not exist");
  require_context(found->second->device, "the stream");
  return found->second;
}

void require_no_capture(const Stream* stream) {
  const Locked machine;
  require(!stream || !stream->capturing(), "not allowed during a capture on this stream");
  for (const auto& [handle, other] : machine->streams) {
    require(other->capturer != std::this_thread::get_id(),
            "not allowed during a capture on this thread");
  }
}

void submit(Stream& stream, Work work) {
  work.check();
  if (const Locked machine; stream.capturing()) return stream.captured.push_back(std::move(work));
  work.run();
}

void charge_launch(Stream& stream) {
  const Locked machine;
  if (!machine->session.hooks.contains("clock")) stream.clock_seconds += kLaunchSeconds;
}

void count(const char* counter) { ++Locked()->session.counters[counter]; }

void log_violation(const char* call, const std::string& message) {
  Locked()->session.violations.push_back(concat(call, ": ", message));
}

bool skipping_arithmetic() { return Locked()->session.skip_arithmetic; }

double ask(const char* hook, const std::string& json, double otherwise) {
  double (*function)(const char*) = nullptr;
  if (const Locked machine; machine->session.hooks.contains(hook)) {
    function = machine->session.hooks.at(hook);
  }
  return function ? function(json.c_str()) : otherwise;
}

}  // namespace sim
