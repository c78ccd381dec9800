#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

namespace convtune {

// Best fit with coalescing, over regions given to it. It never touches the memory, and takes no
// lock.
class Blocks {
 public:
  static constexpr int64_t kAlignment = 256;

  struct Region {
    uintptr_t address;
    int64_t bytes;
  };

  // Sizes are multiples of kAlignment. The region's first `used_bytes` start out taken.
  void add_region(Region region, int64_t used_bytes);
  // Zero when no free block is large enough.
  uintptr_t take(int64_t bytes);
  // Returns the block's size.
  int64_t give_back(uintptr_t address);
  std::vector<Region> remove_idle_regions();
  int64_t largest_free_bytes() const;

 private:
  struct Block {
    int64_t bytes;
    uintptr_t region;
    bool free;
  };
  using Bin = std::set<std::pair<int64_t, uintptr_t>>;
  using Position = std::map<uintptr_t, Block>::iterator;

  static size_t bin_of(int64_t bytes);
  void insert_free(uintptr_t address, int64_t bytes, uintptr_t region);
  void erase_free(Position block);

  std::map<uintptr_t, Block> blocks_;
  std::map<uintptr_t, int64_t> regions_;
  // Bin i holds the free blocks of at least 256 << i bytes, by size and then address.
  std::array<Bin, 21> bins_;
};

}  // namespace convtune
