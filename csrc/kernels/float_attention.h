// Attention over a cache of float32 or float16.
#pragma once

#include "kernels/tree_queries.h"

namespace forerun::FORERUN_ISA {

template <class T>
void store_float_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  int size = cache.head_dim;
  T *keys = key_at<T>(cache, slot), *values = value_at<T>(cache, slot);
  for (int start = 0; start < size; start += kPanel) {
    store(values + start, load_some(value + start, size - start, 0));
    T lanes[kPanel];
    store(lanes, load_some(key + start, size - start, 0));
    for (int i = 0; i < least(kPanel, size - start); ++i) keys[(start + i) * kPanel] = lanes[i];
  }
}

template <class T>
class FloatAttention : public TreeQueries {
 public:
  FloatAttention(const Attention& job, int prefix) : TreeQueries(job, prefix, kPanel) {}

  void score(Range own) {
    float* queries = job_.scratch;  // [query][width]
    for (int query = 0; query < count_; ++query) {
      scale_query(query, queries + query * width);
      __builtin_memset(scores_of(query) + own.first, 0, sizeof(float) * round_up(own.end - own.first, kPanel));
    }
    size_t size = cache_.head_dim;
    for (int slot = own.first; slot < own.end; slot += kPageSlots) {
      const T* keys = key_at<T>(cache_, slot);
      const T* next = slot + kPageSlots < slots ? key_at<T>(cache_, slot + kPageSlots) : value_at<T>(cache_, 0);
      multiply_floats<T>({queries, size_t(width), keys, kPanel, size * kPanel, cache_.head_dim, job_.scores + slot,
                          stride_, distance(keys, next)},
                         count_, ceil_div(least(kPageSlots, slots - slot), kPanel));
    }
  }

  void weigh(Range queries) {
    int path[kMaxRows];
    for (int query = queries.first; query < queries.end; ++query) softmax(query, path);
  }

  void mix(Range queries, Range columns) {
    __builtin_memset(mixed_, 0, sizeof(float) * count_ * width);
    mix_shared(queries, columns, tree_.past + prefix_);
    int path[kMaxRows];
    for (int query = queries.first; query < queries.end; ++query) {
      mix_path(query, columns, trace(query, path), path);
      write_out(query, columns);
    }
  }

 private:
  // The slots that every query sees, each at its own position.
  void mix_shared(Range queries, Range columns, int shared) {
    size_t padded = width;
    for (int slot = 0; slot < shared; slot += kPageSlots) {
      const T* values = value_at<T>(cache_, slot);
      // After the last page come the next head's keys, which lie right behind this head's values.
      const T* next = slot + kPageSlots < shared ? value_at<T>(cache_, slot + kPageSlots)
                                                 : value_at<T>(cache_, 0) + kPageSlots * padded;
      multiply_floats<T>({scores_of(queries.first) + slot, stride_, values + columns.first, padded, kPanel,
                          least(kPageSlots, shared - slot), mixed_ + queries.first * padded + columns.first, padded,
                          distance(values, next)},
                         queries.end - queries.first, (columns.end - columns.first) / kPanel);
    }
  }

  void mix_path(int query, Range columns, int length, const int* path) {
    float* mixed = mixed_ + query * width;
    for (int depth = prefix_; depth < length; ++depth) {
      const T* values = value_at<T>(cache_, tree_.past + path[depth]);
      Vector weight = splat(scores_of(query)[tree_.past + depth]);
      for (int i = columns.first; i < columns.end; i += kPanel)
        store(mixed + i, fma(weight, load(values + i), load(mixed + i)));
    }
  }
};

}  // namespace forerun::FORERUN_ISA
