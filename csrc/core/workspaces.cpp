#include "core/workspaces.h"

#include "core/errors.h"
#include "core/text.h"

namespace convtune {
namespace {

// The framework cannot reclaim what an arena keeps, so an arena keeps nothing large.
constexpr Index kMostKeptBytes = 64 << 20;
// A full GPU has no new page for the driver, but the framework's pools may have a gap this small.
constexpr Index kGapBytes = 64 << 10;

Lease lease_from(const std::shared_ptr<Arena>& arena, Index bytes, bool transient) {
  char* data = arena->allocate(bytes, transient);
  if (!data) return nullptr;
  return Lease(data, [arena](char* held) { arena->free(held); });
}

}  // namespace

Workspaces::Workspaces(std::shared_ptr<Device> device) : device_(std::move(device)) {}

void Workspaces::configure(const ArenaSettings& settings) {
  std::optional<Device::Entered> entered;
  if (!arenas().empty()) entered.emplace(*device_);
  std::unique_lock lock(mutex_);
  const ArenaSettings old_settings = std::exchange(settings_, settings);
  const auto old_arenas = arenas_.take();
  quota_ = std::make_shared<Quota>(settings.limit_bytes);
  lock.unlock();
}

Index Workspaces::limit_bytes() const {
  std::lock_guard lock(mutex_);
  return settings_.limit_bytes;
}

std::shared_ptr<Arena> Workspaces::arena_for(Stream stream) {
  const uint64_t id = device_->stream_id(stream);
  std::unique_lock lock(mutex_);
  if (const auto* arena = arenas_.find(id)) return *arena;
  auto arena = std::make_shared<Arena>(settings_.upstream ? settings_.upstream : device_, quota_,
                                       settings_.growth);
  const auto evicted = arenas_.put(id, arena);
  lock.unlock();
  return arena;
}

std::vector<std::shared_ptr<Arena>> Workspaces::arenas() const {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Arena>> all;
  for (const auto& [id, arena] : arenas_) all.push_back(arena);
  return all;
}

Lease Workspaces::acquire(Index bytes, Use use, Stream stream, Framework& framework) {
  if (bytes == 0) return nullptr;
  Lease lease;
  if (use == Use::capture || (use == Use::call && bytes > kMostKeptBytes)) {
    lease = framework.borrow(bytes);
    if (!lease && use == Use::call) {
      release();
      lease = framework.borrow(bytes);
    }
  } else {
    const std::shared_ptr<Arena> arena = arena_for(stream);
    lease = lease_from(arena, bytes, use == Use::search);
    if (!lease) {
      make_room(framework);
      lease = lease_from(arena, bytes, use == Use::search);
    }
    if (!lease && bytes <= kGapBytes) lease = framework.borrow(bytes);
  }
  if (!lease)
    throw OutOfMemory(concat("out of memory for ", bytes_text(bytes), " of workspace"), bytes);
  return lease;
}

void Workspaces::reserve(Index bytes, Stream stream) {
  if (bytes > 0 && bytes <= kMostKeptBytes) lease_from(arena_for(stream), bytes, false);
}

Index Workspaces::held_bytes(Stream stream) { return arena_for(stream)->stats().held_bytes; }

void Workspaces::release() {
  for (const std::shared_ptr<Arena>& arena : arenas()) {
    const Device::Entered entered(*device_);
    arena->shrink();
  }
}

void Workspaces::make_room(Framework& framework) {
  release();
  framework.empty_cache();
}

ArenaStats Workspaces::stats() const {
  ArenaStats total;
  for (const std::shared_ptr<Arena>& arena : arenas()) {
    const ArenaStats stats = arena->stats();
    total.held_bytes += stats.held_bytes;
    total.used_bytes += stats.used_bytes;
    total.peak_held_bytes += stats.peak_held_bytes;
    total.upstream_allocations += stats.upstream_allocations;
    total.upstream_frees += stats.upstream_frees;
  }
  return total;
}

}  // namespace convtune
