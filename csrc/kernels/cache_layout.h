// Where keys and values lie. A page of the cache holds, for each layer and KV head, a chunk of keys and then one of
// values. The functions are static, like those of formats.h.
//
// Floats: keys as [kPageSlots / 16][head_dim][16], values as [kPageSlots][head_dim rounded up to 16].
// Bytes:  a head is padded to whole blocks, each after a Hadamard transform, and a code is its level plus 128.
//         Keys are [kPageSlots / 16][block][quad][16 slots][4], then a float16 scale for each slot and block.
//         Values are [kPageSlots / 32][head / 16][8 quads of slots][16][4], then a float32 scale for each slot.
#pragma once

#include "weights/formats.h"

namespace forerun {

constexpr int kPageSlots = 64;
constexpr int kBlockCodes = kPanel * kBlock;

enum class CacheType { f32, f16, q8 };

// One layer's and one KV head's share of a cache.
struct HeadCache {
  uint8_t* const* pages;
  size_t keys, values;  // byte offsets into a page
  int head_dim;
  CacheType type;
};

static constexpr size_t key_chunk_bytes(CacheType type, int head_dim) {
  if (type == CacheType::q8) return kPageSlots * ceil_div(head_dim, kBlock) * (kBlock + sizeof(Half));
  return kPageSlots * head_dim * (type == CacheType::f16 ? sizeof(Half) : sizeof(float));
}

static constexpr size_t value_chunk_bytes(CacheType type, int head_dim) {
  if (type == CacheType::q8) return kPageSlots * (round_up(head_dim, kBlock) + sizeof(float));
  return key_chunk_bytes(type, round_up(head_dim, kPanel));
}

// The first of a key's numbers, which lie a panel apart.
template <class T>
static T* key_at(const HeadCache& cache, int slot) {
  int place = slot % kPageSlots;
  return reinterpret_cast<T*>(cache.pages[slot / kPageSlots] + cache.keys) + place / kPanel * cache.head_dim * kPanel +
         place % kPanel;
}

template <class T>
static T* value_at(const HeadCache& cache, int slot) {
  return reinterpret_cast<T*>(cache.pages[slot / kPageSlots] + cache.values) +
         slot % kPageSlots * round_up(cache.head_dim, kPanel);
}

// The block from this column on, of the sixteen keys among which the slot's is.
static inline IntegerBlock byte_keys(const HeadCache& cache, int slot, int column) {
  uint8_t* chunk = cache.pages[slot / kPageSlots] + cache.keys;
  int width = round_up(cache.head_dim, kBlock), block = (slot % kPageSlots / kPanel * width + column) / kBlock;
  return {chunk + block * kBlockCodes, kCacheLine, nullptr,
          reinterpret_cast<Half*>(chunk + kPageSlots * width) + block * kPanel};
}

// The panels from this column on, of the 32 values among which the slot's is.
static inline uint8_t* byte_values(const HeadCache& cache, int slot, int column) {
  int width = round_up(cache.head_dim, kBlock);
  return cache.pages[slot / kPageSlots] + cache.values + (slot % kPageSlots / kBlock * width + column) * kBlock;
}

// Of a code, from the start of such panels.
static constexpr int value_place(int slot, int column) {
  return column / kPanel * kBlockCodes + slot % kBlock / 4 * kCacheLine + column % kPanel * 4 + slot % 4;
}

static inline float* value_scale(const HeadCache& cache, int slot) {
  uint8_t* chunk = cache.pages[slot / kPageSlots] + cache.values;
  return reinterpret_cast<float*>(chunk + kPageSlots * round_up(cache.head_dim, kBlock)) + slot % kPageSlots;
}

}  // namespace forerun
