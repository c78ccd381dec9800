// An upstream of invented addresses, and a simple model of what the arena does with them.
#pragma once

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "harness.h"
#include "memory/arena.h"

namespace arena_model {

using namespace convtune;
using Ranges = std::map<uintptr_t, int64_t>;

inline uintptr_t address_of(const char* data) { return reinterpret_cast<uintptr_t>(data); }
inline char* pointer_to(uintptr_t address) { return reinterpret_cast<char*>(address); }

inline int64_t total(const Ranges& ranges) {
  int64_t bytes = 0;
  for (const auto& range : ranges) bytes += range.second;
  return bytes;
}

// Invented addresses, back to back, so that a merge across regions would look possible.
struct FakeUpstream : Upstream {
  enum class Mood { willing, null, throwing };

  char* allocate(int64_t bytes) override {
    if (on_call) on_call();
    const std::lock_guard lock(mutex);
    if (mood == Mood::throwing) throw std::runtime_error("the upstream failed");
    if (mood == Mood::null || bytes > largest_bytes) return nullptr;
    calls += 'a';
    live[next] = bytes;
    peak_bytes = std::max(peak_bytes, total(live));
    next += bytes;
    return pointer_to(next - bytes);
  }
  void free(char* data) noexcept override {
    if (on_call) on_call();
    const std::lock_guard lock(mutex);
    calls += live.erase(address_of(data)) ? 'f' : '?';
  }
  void empty_cache() noexcept override {
    if (on_call) on_call();
    const std::lock_guard lock(mutex);
    calls += 'e';
  }

  std::mutex mutex;
  Mood mood = Mood::willing;
  int64_t largest_bytes = INT64_MAX, peak_bytes = 0;
  uintptr_t next = 1 << 20;
  Ranges live;
  // A letter for each call that succeeded, and ? for freeing what was not live.
  std::string calls;
  std::function<void()> on_call;
};
using Mood = FakeUpstream::Mood;

// The arena's rules, by search. A free block is a gap between used ones, so it is always coalesced.
struct Model {
  Growth growth;
  Ranges regions, used, transients;
  ArenaStats stats;

  // As (size, address), best fit first.
  std::set<std::pair<int64_t, uintptr_t>> gaps() const {
    std::set<std::pair<int64_t, uintptr_t>> gaps;
    for (const auto& [begin, bytes] : regions) {
      uintptr_t at = begin;
      for (auto block = used.lower_bound(begin); block != used.lower_bound(begin + bytes);
           ++block) {
        if (block->first > at) gaps.emplace(block->first - at, at);
        at = block->first + block->second;
      }
      if (at < begin + bytes) gaps.emplace(begin + bytes - at, at);
    }
    return gaps;
  }

  int64_t held() const { return total(regions) + total(transients); }

  void shrink() {
    stats.upstream_frees += std::erase_if(regions, [&](const auto& region) {
      return used.lower_bound(region.first) == used.lower_bound(region.first + region.second);
    });
  }

  // The address of a free block that fits, or 0.
  uintptr_t reuse(int64_t bytes) {
    for (const auto& [size, address] : gaps()) {
      if (size < bytes) continue;
      used[address] = bytes;
      return address;
    }
    return 0;
  }

  uintptr_t grow(int64_t bytes, bool transient, int64_t room_bytes, uintptr_t address) {
    if (bytes > room_bytes) return 0;
    int64_t doubled = 256;
    while (doubled < bytes) doubled *= 2;
    if (transient) {
      transients[address] = bytes;
    } else {
      const bool rounds = growth == Growth::next_power_of_two && doubled <= room_bytes;
      regions[address] = rounds ? doubled : bytes;
      used[address] = bytes;
    }
    ++stats.upstream_allocations;
    stats.peak_held_bytes = std::max(stats.peak_held_bytes, held());
    return address;
  }

  void check(const ArenaStats& real) const {
    const auto free = gaps();
    CHECK(real.held_bytes == held());
    CHECK(real.used_bytes == total(used) + total(transients));
    CHECK(real.peak_held_bytes == stats.peak_held_bytes);
    CHECK(real.largest_free_bytes == (free.empty() ? 0 : free.rbegin()->first));
    CHECK(real.upstream_allocations == stats.upstream_allocations);
    CHECK(real.upstream_frees == stats.upstream_frees);
  }
};

}  // namespace arena_model
