#pragma once

#include <cstdint>

namespace convtune {

class Upstream {
 public:
  virtual ~Upstream() = default;
  // Aligned to 256 bytes, or null when out of memory.
  virtual char* allocate(int64_t bytes) = 0;
  // Must not hand the memory on while queued work may still use it.
  virtual void free(char* data) noexcept = 0;
  // For an upstream that keeps freed memory: lets go of it.
  virtual void empty_cache() noexcept {}
};

}  // namespace convtune
