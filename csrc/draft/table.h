// Token Recycling's table: for a short context, the model's likeliest next tokens, averaged.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace forerun {

constexpr int kMaxVocabSize = 1 << 20;
constexpr int kRanks = 8;  // of the model's likeliest tokens that the drafter sees

// The model's top tokens after one node, best first.
struct Ranking {
  std::array<int32_t, kRanks> tokens{};
  std::array<float, kRanks> probabilities{};
};

// Stored tables hold these keys, so the function is part of the format. Never 0.
uint32_t context_key(std::span<const int> context);

// The context of the last token but one, whatever the last is. It still says something after a rare token.
inline std::array<int, 2> skip_gram(std::span<const int> suffix) { return {suffix.end()[-2], -2}; }

// Stored as it is: 32 bytes, little-endian.
struct Slot {
  static constexpr int kEntries = 6;
  static constexpr int kProbabilityBits = 12;
  static constexpr uint32_t kCertain = (1 << kProbabilityBits) - 1;

  uint32_t key;                // 0 if the slot is free
  uint16_t count;              // how often the context was seen, less what ageing took
  uint16_t order;              // how many tokens the context has
  uint32_t entries[kEntries];  // token << 12 | probability, best first, then zeros

  static int token(uint32_t entry) { return entry >> kProbabilityBits; }
  static float probability(uint32_t entry) { return (entry & kCertain) / float{kCertain}; }
};
static_assert(sizeof(Slot) == 32);

// A hash table of fixed size. When a bucket is full, the context seen least makes room.
class Table {
 public:
  // A context's row is the mean of about its last `window` rankings.
  Table(size_t slots, int window);

  const Slot* find(std::span<const int> context) const;
  void prefetch(std::span<const int> context) const;
  void learn(std::span<const int> context, const Ranking& ranking);
  // Takes a slot from a stored table, unless this one has seen its context more often.
  void adopt(const Slot& slot);
  std::span<const Slot> slots() const { return slots_; }

 private:
  static constexpr int kWays = 4;

  size_t bucket_of(uint32_t key) const { return (uint64_t{key} * (slots_.size() / kWays) >> 32) * kWays; }
  // The key's own slot, else a free one, else the one to evict.
  Slot& place_for(uint32_t key);

  std::vector<Slot> slots_;
  int window_;
};

}  // namespace forerun
