#include "memory/arena.h"

#include <algorithm>
#include <bit>

namespace convtune {

bool Quota::reserve(int64_t bytes) {
  int64_t held = held_bytes_;
  do {
    if (bytes > limit_bytes_ - held) return false;
  } while (!held_bytes_.compare_exchange_weak(held, held + bytes));
  return true;
}

Arena::Arena(std::shared_ptr<Upstream> upstream, std::shared_ptr<Quota> quota, Growth growth)
    : upstream_(std::move(upstream)), quota_(std::move(quota)), growth_(growth) {}

char* Arena::allocate(int64_t bytes, bool transient) {
  if (bytes > int64_t(1) << 61) return nullptr;
  bytes = (std::max<int64_t>(bytes, 1) + Blocks::kAlignment - 1) & -Blocks::kAlignment;
  {
    std::lock_guard lock(mutex_);
    if (uintptr_t address = blocks_.take(bytes)) {
      stats_.used_bytes += bytes;
      return reinterpret_cast<char*>(address);
    }
  }

  // Idle regions are all too small, and keeping them would add to the peak.
  shrink();
  int64_t region_bytes = bytes;
  if (growth_ == Growth::next_power_of_two && !transient) {
    region_bytes = int64_t(std::bit_ceil(uint64_t(bytes)));
  }
  char* data = take_region(region_bytes);
  if (!data && region_bytes > bytes) data = take_region(region_bytes = bytes);
  if (!data) return nullptr;

  std::lock_guard lock(mutex_);
  if (transient) {
    transients_[data] = bytes;
  } else {
    blocks_.add_region({reinterpret_cast<uintptr_t>(data), region_bytes}, bytes);
  }
  ++stats_.upstream_allocations;
  stats_.used_bytes += bytes;
  stats_.held_bytes += region_bytes;
  stats_.peak_held_bytes = std::max(stats_.peak_held_bytes, stats_.held_bytes);
  return data;
}

void Arena::free(char* data) {
  std::unique_lock lock(mutex_);
  auto transient = transients_.extract(data);
  if (!transient) {
    stats_.used_bytes -= blocks_.give_back(reinterpret_cast<uintptr_t>(data));
    return;
  }
  stats_.used_bytes -= transient.mapped();
  lock.unlock();
  return_region(data, transient.mapped());
  upstream_->empty_cache();
}

void Arena::shrink() {
  std::unique_lock lock(mutex_);
  const std::vector<Blocks::Region> idle = blocks_.remove_idle_regions();
  lock.unlock();
  for (const auto& [address, bytes] : idle) return_region(reinterpret_cast<char*>(address), bytes);
}

ArenaStats Arena::stats() const {
  std::lock_guard lock(mutex_);
  ArenaStats stats = stats_;
  stats.largest_free_bytes = blocks_.largest_free_bytes();
  return stats;
}

char* Arena::take_region(int64_t bytes) {
  if (!quota_->reserve(bytes)) return nullptr;
  try {
    if (char* data = upstream_->allocate(bytes)) return data;
  } catch (...) {
    quota_->release(bytes);
    throw;
  }
  quota_->release(bytes);
  return nullptr;
}

void Arena::return_region(char* data, int64_t bytes) {
  upstream_->free(data);
  {
    std::lock_guard lock(mutex_);
    stats_.held_bytes -= bytes;
    ++stats_.upstream_frees;
  }
  quota_->release(bytes);
}

}  // namespace convtune
