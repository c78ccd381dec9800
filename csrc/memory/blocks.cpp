#include "memory/blocks.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace convtune {

size_t Blocks::bin_of(int64_t bytes) {
  const size_t doublings = std::bit_width(uint64_t(bytes / kAlignment)) - 1;
  return std::min(doublings, std::tuple_size_v<decltype(bins_)> - 1);
}

void Blocks::insert_free(uintptr_t address, int64_t bytes, uintptr_t region) {
  if (bytes == 0) return;
  blocks_[address] = {bytes, region, true};
  bins_[bin_of(bytes)].emplace(bytes, address);
}

void Blocks::erase_free(Position block) {
  bins_[bin_of(block->second.bytes)].erase({block->second.bytes, block->first});
  blocks_.erase(block);
}

void Blocks::add_region(Region region, int64_t used_bytes) {
  regions_[region.address] = region.bytes;
  blocks_[region.address] = {used_bytes, region.address, false};
  insert_free(region.address + used_bytes, region.bytes - used_bytes, region.address);
}

uintptr_t Blocks::take(int64_t bytes) {
  for (size_t bin = bin_of(bytes); bin < bins_.size(); ++bin) {
    auto fit = bins_[bin].lower_bound({bytes, 0});
    if (fit == bins_[bin].end()) continue;
    const auto [size, address] = *fit;
    bins_[bin].erase(fit);
    Block& block = blocks_.at(address);
    block = {bytes, block.region, false};
    insert_free(address + bytes, size - bytes, block.region);
    return address;
  }
  return 0;
}

int64_t Blocks::give_back(uintptr_t address) {
  const Position block = blocks_.find(address);
  if (block == blocks_.end() || block->second.free) {
    throw std::logic_error("freeing a block that the arena has not handed out");
  }
  const Block freed = block->second;
  int64_t bytes = freed.bytes;
  auto merges = [&](Position other) {
    return other->second.free && other->second.region == freed.region;
  };
  if (Position next = std::next(block); next != blocks_.end() && merges(next)) {
    bytes += next->second.bytes;
    erase_free(next);
  }
  if (block != blocks_.begin() && merges(std::prev(block))) {
    address = std::prev(block)->first;
    bytes += std::prev(block)->second.bytes;
    erase_free(std::prev(block));
    blocks_.erase(block);
  }
  insert_free(address, bytes, freed.region);
  return freed.bytes;
}

std::vector<Blocks::Region> Blocks::remove_idle_regions() {
  std::vector<Region> idle;
  for (const auto& [address, bytes] : regions_) {
    const Position first = blocks_.find(address);
    if (!first->second.free || first->second.bytes != bytes) continue;
    erase_free(first);
    idle.push_back({address, bytes});
  }
  for (const Region& region : idle) regions_.erase(region.address);
  return idle;
}

int64_t Blocks::largest_free_bytes() const {
  for (auto bin = bins_.rbegin(); bin != bins_.rend(); ++bin) {
    if (!bin->empty()) return bin->rbegin()->first;
  }
  return 0;
}

}  // namespace convtune
