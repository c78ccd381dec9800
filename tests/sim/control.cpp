// What the Simulator class in __init__.py calls. A function that can fail returns why, or null.
#include <algorithm>
#include <utility>

#include "sim/machine.h"

namespace sim {
namespace {

constexpr uintptr_t kStreamHandleStep = 0x1000;

auto& graphs = *new std::vector<std::shared_ptr<const std::vector<Work>>>;

// Valid until this thread's next call.
const char* keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

const char* attempt(const std::function<void()>& body) {
  try {
    body();
    return nullptr;
  } catch (const Violation& violation) {
    return keep(violation.message);
  }
}

Stream& created_stream(uintptr_t handle) {
  const Locked machine;
  require(machine->streams.contains(handle), "stream ", handle, " is not from create_stream");
  return *machine->streams.at(handle);
}

std::string json_object(const std::map<std::string, int64_t>& values) {
  std::string text;
  for (const auto& [name, value] : values) {
    text += concat(text.empty() ? "" : ",", std::quoted(name), ":", value);
  }
  return "{" + text + "}";
}

}  // namespace

SIM_EXPORT void sim_reset() {
  const Locked machine;
  machine->session = {};
  machine->session.peak_bytes = machine->held_bytes;
  for (const auto& [handle, stream] : machine->streams) {
    stream->capturer = {};
    stream->captured.clear();
  }
}

SIM_EXPORT void sim_set_capacity(size_t bytes) { Locked()->session.capacity_bytes = bytes; }

SIM_EXPORT void sim_set_cudnn_version(size_t version) { Locked()->session.cudnn_version = version; }

SIM_EXPORT void sim_skip_arithmetic(size_t skip) { Locked()->session.skip_arithmetic = skip; }

SIM_EXPORT void sim_set_hook(const char* name, double (*function)(const char*)) {
  const Locked machine;
  machine->session.hooks[name] = function;
  if (!function) machine->session.hooks.erase(name);
}

SIM_EXPORT void sim_log_violation(const char* call, const char* message) {
  log_violation(call, message);
}

// Each ends with a unit separator.
SIM_EXPORT const char* sim_violations() {
  const Locked machine;
  std::string text;
  for (const std::string& violation : machine->session.violations) text += violation + '\x1f';
  return keep(text);
}

SIM_EXPORT const char* sim_log(const char* name) {
  return keep(json_list(Locked()->session.logs[name]));
}

SIM_EXPORT const char* sim_counters() {
  const Locked machine;
  Session& session = machine->session;
  auto counters = session.counters;
  counters["held_bytes"] = machine->held_bytes;
  counters["peak_bytes"] = session.peak_bytes;
  counters["plans_built"] = session.logs["built"].size();
  counters["heuristic_queries"] = session.logs["listed"].size();
  counters["executions"] = session.logs["executions"].size();
  return keep(concat("[", json_object(counters), ",", json_object(session.launches), "]"));
}

SIM_EXPORT const char* sim_register(uintptr_t address, size_t bytes, size_t device) {
  return attempt([&] {
    require(device < kDevices, "there is no device ", device);
    Locked()->registered.emplace(address, Range{address, address + bytes, int(device)});
  });
}

// Of several at one address, the shortest goes first: any of the others may still be in use.
SIM_EXPORT const char* sim_unregister(uintptr_t address) {
  return attempt([&] {
    const Locked machine;
    const auto [first, last] = machine->registered.equal_range(address);
    require(first != last, "address ", address, " is not registered");
    machine->registered.erase(std::min_element(
        first, last, [](const auto& a, const auto& b) { return a.second.end < b.second.end; }));
  });
}

SIM_EXPORT const char* sim_create_stream(size_t device, uintptr_t* handle) {
  return attempt([&] {
    require(device < kDevices, "there is no device ", device);
    const Locked machine;
    *handle = kStreamHandleStep;
    while (machine->streams.contains(*handle)) *handle += kStreamHandleStep;
    machine->streams[*handle] = machine->new_stream(int(device));
  });
}

SIM_EXPORT const char* sim_destroy_stream(uintptr_t handle) {
  return attempt([&] {
    const Locked machine;
    created_stream(handle).captured.clear();
    machine->streams.erase(handle);
  });
}

SIM_EXPORT const char* sim_begin_capture(uintptr_t handle) {
  return attempt([&] {
    const Locked machine;
    Stream& stream = created_stream(handle);
    require(!stream.capturing(), "the stream is already capturing");
    stream.capturer = std::this_thread::get_id();
  });
}

SIM_EXPORT const char* sim_end_capture(uintptr_t handle, size_t* graph) {
  return attempt([&] {
    const Locked machine;
    Stream& stream = created_stream(handle);
    require(stream.capturing(), "the stream is not capturing");
    stream.capturer = {};
    graphs.push_back(std::make_shared<std::vector<Work>>(std::exchange(stream.captured, {})));
    *graph = graphs.size();
  });
}

SIM_EXPORT const char* sim_replay(size_t number) {
  const char* error = attempt([&] {
    const auto graph = [&] {
      const Locked machine;
      require(number >= 1 && number <= graphs.size(), "there is no graph ", number);
      return graphs[number - 1];
    }();
    for (const Work& work : *graph) work.check();
    for (const Work& work : *graph) work.run();
  });
  if (error) log_violation("replay", error);
  return error;
}

}  // namespace sim
