// Attention over a cache of bytes, with both products in integers.
//
// Sixteen keys are a panel of q8 weights, and the queries its rows. A value has one scale, which moves into its weight.
// The weights are then rounded to bytes in blocks of 32 positions, and the values of those are panels of q8_0.
#pragma once

#include "kernels/block_product.h"
#include "kernels/encode.h"
#include "kernels/tree_queries.h"

namespace forerun::FORERUN_ISA {

inline void load_transformed(const float* head, int size, int first, Vector (&block)[2]) {
  for (int half = 0; half < 2; ++half, first += kPanel)
    block[half] = first < size ? load_some(head + first, size - first, 0) : splat(0);
  transform(block);
}

inline void round_to_codes(const Vector (&block)[2], float step, uint8_t (&codes)[kBlock]) {
  int32_t levels[kBlock];
  for (int half = 0; half < 2; ++half) store(levels + half * kPanel, clamp(block[half] * splat(1 / step), -127, 127));
  narrow(levels, reinterpret_cast<int8_t*>(codes));
  for (uint8_t& code : codes) code ^= 0x80;
}

inline void store_byte_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  constexpr float kLeastHalf = 0x1p-14f, kRoundedUp = 1 + 0x1p-10f;  // a step that shrank would break q8's bound
  int size = cache.head_dim;
  Vector block[2], peak = splat(1e-30f);
  uint8_t codes[kBlock];
  for (int first = 0; first < size; first += kBlock) {
    load_transformed(key, size, first, block);
    float norm = __builtin_sqrtf(max_of(sum_across<8, 4, 1>(fma(block[0], block[0], block[1] * block[1]))));
    float step = most(most(max_of(max(abs(block[0]), abs(block[1]))) / 127, norm / kWeightNorm), kLeastHalf);
    Half scales[kPanel];
    store(scales, splat(step * kRoundedUp));
    round_to_codes(block, first_lane(load(scales)), codes);
    IntegerBlock keys = byte_keys(cache, slot, first);
    keys.scales[slot % kPanel] = scales[0];
    for (int quad = 0; quad < kBlock / 4; ++quad)
      __builtin_memcpy(keys.codes + quad * kCacheLine + slot % kPanel * 4, codes + quad * 4, 4);

    load_transformed(value, size, first, block);
    peak = max(peak, max(abs(block[0]), abs(block[1])));
  }
  float step = max_of(peak) / 127;
  *value_scale(cache, slot) = step / kBlock;  // transforming back multiplies by that
  for (int first = 0; first < size; first += kBlock) {
    load_transformed(value, size, first, block);
    round_to_codes(block, step, codes);
    uint8_t* values = byte_values(cache, slot, first);
    for (int i = 0; i < kBlock; ++i) values[value_place(slot, i)] = codes[i];
  }
}

// Calls body(Count<rows>, first row) for tiles of like height.
template <class Body>
[[gnu::always_inline]] inline void in_tiles(Range rows, Body body) {
  for (int row = rows.first, tiles = ceil_div(rows.end - row, kIntegerTile); tiles > 0; --tiles)
    with_count<kIntegerTile>(ceil_div(rows.end - row, tiles),
                             [&](auto count) { body(count, row), row += count.value; });
}

class ByteAttention : public TreeQueries {
 public:
  ByteAttention(const Attention& job, int prefix)
      : TreeQueries(job, prefix, kBlock), weights_(reinterpret_cast<ByteInput*>(scores_of(count_))) {}

  void score(Range own) {
    auto* queries = reinterpret_cast<ByteInput*>(job_.scratch);  // [block][query]
    __builtin_memset(mixed_, 0, sizeof(float) * width);
    for (int query = 0; query < count_; ++query) {
      scale_query(query, mixed_);
      encode_bytes<true>(mixed_, nullptr, Format::q8, 0, width / kBlock, queries + query, count_);
    }
    for (int slot = own.first; slot < own.end; slot += kPageSlots) {
      const uint8_t* next =
          slot + kPageSlots < slots ? byte_keys(cache_, slot + kPageSlots, 0).codes : byte_values(cache_, 0, 0);
      in_tiles({0, count_}, [&](auto rows, int row) {
        score_page<rows.value>(slot, queries + row, scores_of(row), row ? nullptr : next);
      });
    }
  }

  void weigh(Range queries) {
    int path[kMaxRows];
    for (int query = queries.first; query < queries.end; ++query) {
      int seen = tree_.past + softmax(query, path), slot = 0;
      float* weights = scores_of(query);
      for (int shared = tree_.past + prefix_; slot + kPanel <= shared; slot += kPanel)
        store(weights + slot, load(weights + slot) * load(value_scale(cache_, slot)));
      for (; slot < seen; ++slot) weights[slot] *= *value_scale(cache_, slot_at(slot, path));
      for (; slot % kBlock; ++slot) weights[slot] = 0;
      encode_bytes<false>(weights, nullptr, Format::q8_0, 0, slot / kBlock, weights_ + query, count_);
    }
  }

  void mix(Range queries, Range columns) {
    __builtin_memset(mixed_, 0, sizeof(float) * count_ * width);
    int shared = (tree_.past + prefix_) / kBlock * kBlock;
    for (int slot = 0; slot < shared; slot += kPageSlots) {
      // After the last page come the next head's keys, which lie right behind this head's values.
      const uint8_t* next = slot + kPageSlots < slots ? byte_values(cache_, slot + kPageSlots, 0)
                                                      : reinterpret_cast<uint8_t*>(value_scale(cache_, 0) + kPageSlots);
      in_tiles(queries, [&](auto rows, int row) {
        ptrdiff_t ahead = row > queries.first ? 0 : distance(byte_values(cache_, slot, 0), next);
        mix_blocks<rows.value>(byte_values(cache_, slot, 0), {slot, least(slot + kPageSlots, shared)}, row, columns,
                               ahead);
      });
    }
    for (int query = queries.first; query < queries.end; ++query) {
      mix_rest(query, shared, columns);
      for (int first = columns.first; first < columns.end; first += kBlock) {
        float* mixed = mixed_ + query * width + first;
        Vector block[2] = {load(mixed), load(mixed + kPanel)};
        transform(block);
        store(mixed, block[0]), store(mixed + kPanel, block[1]);
      }
      write_out(query, columns);
    }
  }

 private:
  static void prefetch_block(const uint8_t* codes, ptrdiff_t ahead) {
#pragma GCC unroll 8
    for (int line = 0; line < kBlockCodes; line += kCacheLine) prefetch(codes + line, ahead);
  }

  int slot_at(int position, const int* path) const {
    return position < tree_.past + prefix_ ? position : tree_.past + path[position - tree_.past];
  }

  template <int Rows>
  [[gnu::noinline]] void score_page(int first, const ByteInput* queries, float* scores, const uint8_t* next) const {
    IntegerBlock keys = byte_keys(cache_, first, 0);
    ptrdiff_t ahead = distance(keys.codes, next);
    size_t apart = width * kPanel;
    for (int slot = first; slot < least(first + kPageSlots, slots); slot += kMostPanels * kPanel) {
      Vector sums[Rows * kMostPanels] = {};
      for (int block = 0; block < width / kBlock; ++block, keys.codes += kBlockCodes, keys.scales += kPanel) {
        for (int p = 0; next && p < kMostPanels; ++p) prefetch_block(keys.codes + p * apart, ahead);
        if (next) prefetch(keys.scales, ahead);
        block_tile<Format::q8, Rows, kMostPanels>(keys, apart, width / kBlock * kPanel, queries + block * count_, sums);
      }
      keys.codes += (kMostPanels - 1) * apart, keys.scales += (kMostPanels - 1) * width / kBlock * kPanel;
#pragma GCC unroll 16
      for (int i = 0; i < Rows * kMostPanels; ++i)
        store(scores + i / kMostPanels * stride_ + slot + i % kMostPanels * kPanel, sums[i]);
    }
  }

  // Adds the blocks of these positions, whose values start at `values` and lie in one page.
  template <int Rows>
  [[gnu::noinline]] void mix_blocks(uint8_t* values, Range positions, int query, Range columns, ptrdiff_t ahead) const {
    constexpr int kSums = Rows * kMostPanels;
    for (int column = columns.first; column < columns.end; column += kMostPanels * kPanel) {
      auto place = [&](int i) {
        return mixed_ + (query + i / kMostPanels) * width + column + i % kMostPanels * kPanel;
      };
      Vector sums[kSums];
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) sums[i] = load(place(i));
      IntegerBlock block{values + column * kBlock, kCacheLine, nullptr, nullptr};
      for (int first = positions.first; first < positions.end; first += kBlock, block.codes += kBlock * width) {
        for (int p = 0; ahead && p < kMostPanels; ++p) prefetch_block(block.codes + p * kBlockCodes, ahead);
        const ByteInput* weights = weights_ + first / kBlock * count_ + query;
        Ints dots[Rows][kMostPanels * kParts];
        dot<Format::q8_0, 0, kBlock / 4>(block, kBlockCodes, weights, 0, dots);
#pragma GCC unroll 16
        for (int i = 0; i < kSums; ++i) {
          const Ints* own = dots[i / kMostPanels] + i % kMostPanels * kParts;
          sums[i] =
              fma(by_part([&](int p) { return to_floats(own[p]); }), splat(weights[i / kMostPanels].scale), sums[i]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) store(place(i), sums[i]);
    }
  }

  // The blocks in which the queries part. One that holds a node away from its position is put right in a copy.
  void mix_rest(int query, int first, Range columns) const {
    int path[kMaxRows], seen = tree_.past + trace(query, path);
    auto* copy = reinterpret_cast<uint8_t*>(mixed_ + count_ * width);
    for (; first < seen; first += kBlock) {
      uint8_t* values = byte_values(cache_, first, 0);
      for (int position = most(first, tree_.past + prefix_); position < least(first + kBlock, seen); ++position) {
        int slot = slot_at(position, path);
        if (slot == position) continue;
        if (values != copy) values = static_cast<uint8_t*>(__builtin_memcpy(copy, values, kBlock * width));
        const uint8_t* from = byte_values(cache_, slot, 0);
        for (int i = columns.first; i < columns.end; ++i) copy[value_place(position, i)] = from[value_place(slot, i)];
      }
      mix_blocks<1>(values, {first, first + kBlock}, query, columns, 0);
    }
  }

  ByteInput* const weights_;  // [block][query], behind the scores
};

}  // namespace forerun::FORERUN_ISA
