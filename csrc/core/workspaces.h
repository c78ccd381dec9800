#pragma once

#include <mutex>

#include "core/device.h"
#include "core/lru.h"
#include "memory/arena.h"

namespace convtune {

// Memory that goes back where it came from when the last copy is dropped.
using Lease = std::shared_ptr<char>;

// The allocator of torch or CuPy.
class Framework {
 public:
  virtual ~Framework() = default;
  // On the current stream. Null when out of memory.
  virtual Lease borrow(Index bytes) = 0;
  virtual void empty_cache() = 0;
};

struct ArenaSettings {
  // Null for the device's own.
  std::shared_ptr<Upstream> upstream;
  Index limit_bytes = INT64_MAX;
  Growth growth = Growth::same_as_requested;
};

// A device's arenas, one a stream, and the rules for when to use them.
class Workspaces {
 public:
  enum class Use { call, search, capture };

  explicit Workspaces(std::shared_ptr<Device> device);

  Device& device() const { return *device_; }
  // Buffers in use stay valid, and go back to the upstream that they came from.
  void configure(const ArenaSettings& settings);
  Index limit_bytes() const;

  // Throws OutOfMemory. The device must be entered until the lease is dropped.
  Lease acquire(Index bytes, Use use, Stream stream, Framework& framework);
  // Grows the stream's arena now, if memory allows, so that a later call need not.
  void reserve(Index bytes, Stream stream);
  Index held_bytes(Stream stream);
  void release();
  // Gives the device all the idle memory that the arenas and the framework hold.
  void make_room(Framework& framework);
  // Summed over the arenas.
  ArenaStats stats() const;

 private:
  std::shared_ptr<Arena> arena_for(Stream stream);
  std::vector<std::shared_ptr<Arena>> arenas() const;

  const std::shared_ptr<Device> device_;
  mutable std::mutex mutex_;
  ArenaSettings settings_;
  std::shared_ptr<Quota> quota_ = std::make_shared<Quota>();
  // Bounded, since nobody says when a stream is destroyed.
  Lru<uint64_t, std::shared_ptr<Arena>> arenas_{16};
};

}  // namespace convtune
