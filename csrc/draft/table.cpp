#include "draft/table.h"

#include <algorithm>
#include <stdexcept>

namespace forerun {

uint32_t context_key(std::span<const int> context) {
  uint64_t hash = context.size();
  for (int token : context) {
    hash = (hash ^ static_cast<uint64_t>(token) << 8) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 29;
  }
  return std::max<uint32_t>(hash * 0xBF58476D1CE4E5B9 >> 32, 1);
}

Table::Table(size_t slots, int window) : slots_(slots / kWays * kWays), window_(window) {
  if (slots_.empty()) throw std::invalid_argument("a table needs at least four slots");
}

const Slot* Table::find(std::span<const int> context) const {
  uint32_t key = context_key(context);
  for (const Slot& slot : slots().subspan(bucket_of(key), kWays))
    if (slot.key == key) return &slot;
  return nullptr;
}

void Table::prefetch(std::span<const int> context) const {
  const Slot* bucket = &slots_[bucket_of(context_key(context))];
  __builtin_prefetch(bucket);
  __builtin_prefetch(bucket + kWays / 2);
}

Slot& Table::place_for(uint32_t key) {
  Slot* bucket = &slots_[bucket_of(key)];
  Slot* own = std::ranges::find(bucket, bucket + kWays, key, &Slot::key);
  return own < bucket + kWays ? *own : *std::ranges::min_element(bucket, bucket + kWays, {}, &Slot::count);
}

void Table::learn(std::span<const int> context, const Ranking& ranking) {
  uint32_t key = context_key(context);
  Slot& slot = place_for(key);
  if (slot.key != key) {
    // An eviction ages one of the survivors, or a full table would keep old favourites for ever.
    Slot& neighbour = slots_[bucket_of(key) + key % kWays];
    if (slot.key && neighbour.count > 1) --neighbour.count;
    slot = {key, 0, static_cast<uint16_t>(context.size()), {}};
  }
  slot.count += slot.count < UINT16_MAX;
  float rate = 1.f / std::min<int>(slot.count, window_);

  struct Entry {
    int token;
    float probability;
  };
  std::array<Entry, Slot::kEntries + kRanks> merged;
  auto end = merged.begin();
  for (uint32_t entry : slot.entries)
    if (entry) *end++ = {Slot::token(entry), Slot::probability(entry) * (1 - rate)};
  for (int rank = 0; rank < kRanks; ++rank) {
    auto entry = std::ranges::find(merged.begin(), end, ranking.tokens[rank], &Entry::token);
    if (entry == end) *end++ = {ranking.tokens[rank], 0};
    entry->probability += rate * ranking.probabilities[rank];
  }
  for (int place = 0; place < Slot::kEntries; ++place) {
    auto best = std::ranges::max_element(merged.begin(), end, {}, &Entry::probability);
    uint32_t level = std::clamp(best->probability, 0.f, 1.f) * Slot::kCertain + 0.5f;
    slot.entries[place] = level ? uint32_t(best->token) << Slot::kProbabilityBits | level : 0;
    best->probability = 0;
  }
}

void Table::adopt(const Slot& slot) {
  Slot& place = place_for(slot.key);
  if (slot.key && slot.count > place.count) place = slot;
}

}  // namespace forerun
