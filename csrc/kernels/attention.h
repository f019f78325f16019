// Tree attention. Every query sums its keys in the order of their positions, wherever
// they lie in the cache, so a node of a tree equals the same token in a chain.
#pragma once

#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

inline ptrdiff_t distance(const void* from, const void* to) {
  return reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
}

template <class T>
void store_kv_as(const HeadCache& cache, int slot, const float* key, const float* value) {
  int size = cache.head_dim;
  T *keys = key_at<T>(cache, slot), *values = value_at<T>(cache, slot);
  for (int start = 0; start < size; start += kPanel) {
    store(values + start, load_some(value + start, size - start, 0));
    T lanes[kPanel];
    store(lanes, load_some(key + start, size - start, 0));
    for (int i = 0; i < least(kPanel, size - start); ++i) keys[(start + i) * kPanel] = lanes[i];
  }
}

inline void store_kv(const HeadCache& cache, int slot, const float* key, const float* value) {
  cache.half ? store_kv_as<Half>(cache, slot, key, value) : store_kv_as<float>(cache, slot, key, value);
}

// Turns the scores from `start` up to `count` into weights that are not yet normalised, and returns their sum.
// Those before get a weight of exactly zero, so it does not matter how many of them a pass takes in.
inline float exponentiate(float* scores, int start, int count, const float* sink) {
  int first = start / kPanel * kPanel;
  for (int i = first; i < start; ++i) scores[i] = -kInfinity;
  for (int i = count; i < round_up(count, kPanel); ++i) scores[i] = -kInfinity;
  Vector top = splat(-kInfinity), total = splat(0);
  for (int i = first; i < count; i += kPanel) top = max(top, load(scores + i));
  Vector peak = splat(max_of(top));
  for (int i = first; i < count; i += kPanel) {
    Vector weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total = total + weights;
  }
  for (int i = 0; i < start; ++i) scores[i] = 0;
  return sink ? sum_of(total) + first_lane(exp(splat(*sink) - peak)) : sum_of(total);
}

template <class T>
class TreeAttention {
 public:
  explicit TreeAttention(const Attention& job)
      : job_(job),
        cache_(job.cache),
        tree_(job.tree),
        count_(job.query_count),
        width_(round_up(job.cache.head_dim, kPanel)),
        slots_(job.tree.past + (job.seen_nodes == kOwnPath ? node_of(count_ - 1) + 1 : job.seen_nodes)),
        stride_(round_up(slots_, kPageSlots) + kPanel),  // never a power of two, which would thrash the cache
        queries_(job.scratch),
        mixed_(queries_ + count_ * width_),
        scores_(job.scores) {}

  // The tree's first `prefix` nodes are on every query's path.
  void run(int prefix) {
    auto is = [&](Stage stage) { return job_.stage == stage || job_.stage == Stage::all; };
    if (is(Stage::score)) score(share_of(slots_, kPageSlots, job_.piece, job_.pieces));
    if (is(Stage::weigh)) weigh(share_of(count_, 1, job_.piece, job_.pieces), prefix);
    // Columns first, a cache line's worth at least: pieces of the queries read the same values.
    int across = least(job_.pieces, ceil_div(width_, 2 * kPanel)), down = job_.pieces / across;
    if (is(Stage::mix) && job_.piece < across * down)
      mix(share_of(count_, 1, job_.piece / across, down), share_of(width_, 2 * kPanel, job_.piece % across, across),
          prefix);
  }

 private:
  struct Range {
    int first, end;
  };

  static Range share_of(int size, int unit, int64_t piece, int pieces) {
    int units = ceil_div(size, unit);
    return {static_cast<int>(units * piece / pieces) * unit, least<int>(size, units * (piece + 1) / pieces * unit)};
  }

  int node_of(int query) const { return (job_.first_query + query) / job_.group; }

  size_t place_of(int query, size_t stride) const {
    return (node_of(query) - job_.first_node) * stride + (job_.first_query + query) % job_.group * cache_.head_dim;
  }

  // Fills path[depth] past the shared prefix with the query's ancestors, and returns the path's length.
  int trace(int query, int prefix, int* path) const {
    if (job_.seen_nodes != kOwnPath) return prefix;
    int node = node_of(query), length = tree_.depths[node] + 1;
    for (int depth = length - 1; depth >= prefix; --depth, node = tree_.parents[node]) path[depth] = node;
    return length;
  }

  float* scores_of(int query) const { return scores_ + query * stride_; }

  void score(Range slots) {
    if (slots.first >= slots.end) return;
    for (int query = 0; query < count_; ++query) {
      const float* from = job_.queries + place_of(query, job_.query_stride);
      for (int i = 0; i < cache_.head_dim; ++i) queries_[query * width_ + i] = from[i] * job_.scale;
      __builtin_memset(scores_of(query) + slots.first, 0, sizeof(float) * round_up(slots.end - slots.first, kPanel));
    }
    size_t size = cache_.head_dim;
    for (int slot = slots.first; slot < slots.end; slot += kPageSlots) {
      const T* keys = key_at<T>(cache_, slot);
      const T* next = slot + kPageSlots < slots_ ? key_at<T>(cache_, slot + kPageSlots) : value_at<T>(cache_, 0);
      multiply_floats<T>({queries_, width_, keys, kPanel, size * kPanel, cache_.head_dim, scores_ + slot, stride_,
                          distance(keys, next)},
                         count_, ceil_div(least(kPageSlots, slots_ - slot), kPanel));
    }
  }

  void weigh(Range queries, int prefix) {
    int path[kMaxRows];
    for (int query = queries.first; query < queries.end; ++query) {
      float* scores = scores_of(query);
      int length = trace(query, prefix, path);
      for (int depth = prefix; depth < length; ++depth) scores[tree_.past + depth] = scores[tree_.past + path[depth]];
      int start = job_.window ? most(0, tree_.past + tree_.depths[node_of(query)] + 1 - job_.window) : 0;
      const float* sink = job_.sinks ? job_.sinks + (job_.first_query + query) % job_.group : nullptr;
      scores[stride_ - 1] = exponentiate(scores, start, tree_.past + length, sink);
    }
  }

  void mix(Range queries, Range columns, int prefix) {
    if (queries.first >= queries.end) return;
    __builtin_memset(mixed_, 0, sizeof(float) * count_ * width_);
    mix_shared(queries, columns, tree_.past + prefix);
    int path[kMaxRows];
    for (int query = queries.first; query < queries.end; ++query) {
      mix_path(query, columns, prefix, trace(query, prefix, path), path);
      float *to = job_.out + place_of(query, job_.out_stride), total = scores_of(query)[stride_ - 1];
      for (int i = columns.first; i < least(columns.end, cache_.head_dim); ++i)
        to[i] = mixed_[query * width_ + i] / total;
    }
  }

  // The slots that every query sees, each at its own position.
  void mix_shared(Range queries, Range columns, int shared) {
    for (int slot = 0; slot < shared; slot += kPageSlots) {
      const T* values = value_at<T>(cache_, slot);
      // After the last page come the next head's keys, which lie right behind this head's values.
      const T* next = slot + kPageSlots < shared ? value_at<T>(cache_, slot + kPageSlots)
                                                 : value_at<T>(cache_, 0) + kPageSlots * width_;
      multiply_floats<T>({scores_of(queries.first) + slot, stride_, values + columns.first, width_, kPanel,
                          least(kPageSlots, shared - slot), mixed_ + queries.first * width_ + columns.first, width_,
                          distance(values, next)},
                         queries.end - queries.first, (columns.end - columns.first) / kPanel);
    }
  }

  void mix_path(int query, Range columns, int prefix, int length, const int* path) {
    float* mixed = mixed_ + query * width_;
    for (int depth = prefix; depth < length; ++depth) {
      const T* values = value_at<T>(cache_, tree_.past + path[depth]);
      Vector weight = splat(scores_of(query)[tree_.past + depth]);
      for (int i = columns.first; i < columns.end; i += kPanel)
        store(mixed + i, fma(weight, load(values + i), load(mixed + i)));
    }
  }

  const Attention& job_;
  const HeadCache& cache_;
  const TreeLayout& tree_;
  const int count_;
  const size_t width_;
  const int slots_;
  const size_t stride_;
  float* const queries_;  // [query][width]
  float* const mixed_;    // [query][width]
  float* const scores_;   // [query][stride]; the last of a row becomes the sum of its weights
};

inline void attend(Attention job) {
  int prefix = kMaxRows;
  for (int query = job.first_query; query < job.first_query + job.query_count; ++query)
    prefix = least(prefix, job.tree.prefix_lengths[query / job.group]);
  // The pages that lie before every query's window are left out. That may leave `past` negative.
  int skipped = job.window ? most(0, job.tree.past + prefix - job.window) / kPageSlots : 0;
  job.cache.pages += skipped;
  job.tree.past -= skipped * kPageSlots;
  if (job.seen_nodes != kOwnPath) prefix = job.seen_nodes;
  job.cache.half ? TreeAttention<Half>(job).run(prefix) : TreeAttention<float>(job).run(prefix);
}

}  // namespace forerun::FORERUN_ISA
