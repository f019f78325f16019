// What attention does alike for every type of cache: which keys a query sees, and its softmax.
#pragma once

#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

struct Range {
  int first, end;
};

inline Range share_of(int size, int unit, int64_t piece, int pieces) {
  int units = ceil_div(size, unit);
  return {static_cast<int>(units * piece / pieces) * unit, least<int>(size, units * (piece + 1) / pieces * unit)};
}

inline ptrdiff_t distance(const void* from, const void* to) {
  return reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
}

// Turns the scores from `start` up to `count` into weights that are not yet normalised, and returns their sum.
// Those before get a weight of exactly zero, so it does not matter how many of them a pass takes in.
inline float exponentiate(float* scores, int start, int count, const float* sink) {
  int first = start / kPanel * kPanel;
  for (int i = first; i < start; ++i) scores[i] = -kInfinity;
  for (int i = count; i < round_up(count, kPanel); ++i) scores[i] = -kInfinity;
  Vector tops[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)}, total = splat(0);
  int at = first;
  for (; at + 3 * kPanel < count; at += 4 * kPanel)  // one maximum would wait for itself
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) tops[i] = max(tops[i], load(scores + at + i * kPanel));
  for (; at < count; at += kPanel) tops[0] = max(tops[0], load(scores + at));
  Vector peak = splat(max_of(max(max(tops[0], tops[1]), max(tops[2], tops[3]))));
  for (int i = first; i < count; i += kPanel) {
    Vector weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total = total + weights;
  }
  for (int i = 0; i < start; ++i) scores[i] = 0;
  return sink ? sum_of(total) + first_lane(exp(splat(*sink) - peak)) : sum_of(total);
}

class TreeQueries {
 public:
  const int slots;  // that any query sees
  const int width;  // of a head, padded

 protected:
  // The tree's first `prefix` nodes are on every query's path.
  TreeQueries(const Attention& job, int prefix, int unit)
      : slots(job.tree.past +
              (job.seen_nodes == kOwnPath ? (job.first_query + job.query_count - 1) / job.group + 1 : job.seen_nodes)),
        width(round_up(job.cache.head_dim, unit)),
        job_(job),
        cache_(job.cache),
        tree_(job.tree),
        count_(job.query_count),
        prefix_(prefix),
        stride_(score_stride(slots)),
        mixed_(job.scratch + count_ * width) {}

  int node_of(int query) const { return (job_.first_query + query) / job_.group; }

  size_t place_of(int query, size_t stride) const {
    return (node_of(query) - job_.first_node) * stride + (job_.first_query + query) % job_.group * cache_.head_dim;
  }

  void scale_query(int query, float* to) const {
    const float* from = job_.queries + place_of(query, job_.query_stride);
    for (int i = 0; i < cache_.head_dim; ++i) to[i] = from[i] * job_.scale;
  }

  // Fills path[depth] past the shared prefix with the query's ancestors, and returns the path's length.
  int trace(int query, int* path) const {
    if (job_.seen_nodes != kOwnPath) return prefix_;
    int node = node_of(query), length = tree_.depths[node] + 1;
    for (int depth = length - 1; depth >= prefix_; --depth, node = tree_.parents[node]) path[depth] = node;
    return length;
  }

  float* scores_of(int query) const { return job_.scores + query * stride_; }

  // Moves the scores of the query's path to their positions, and makes weights of all. Returns the path's length.
  int softmax(int query, int* path) const {
    float* scores = scores_of(query);
    int length = trace(query, path);
    for (int depth = prefix_; depth < length; ++depth) scores[tree_.past + depth] = scores[tree_.past + path[depth]];
    int start = job_.window ? most(0, tree_.past + tree_.depths[node_of(query)] + 1 - job_.window) : 0;
    const float* sink = job_.sinks ? job_.sinks + (job_.first_query + query) % job_.group : nullptr;
    scores[stride_ - 1] = exponentiate(scores, start, tree_.past + length, sink);
    return length;
  }

  void write_out(int query, Range columns) const {
    float *to = job_.out + place_of(query, job_.out_stride), total = scores_of(query)[stride_ - 1];
    for (int i = columns.first; i < least(columns.end, cache_.head_dim); ++i) to[i] = mixed_[query * width + i] / total;
  }

  const Attention& job_;
  const HeadCache& cache_;
  const TreeLayout& tree_;
  const int count_, prefix_;
  const size_t stride_;  // of the scores. The last of a row becomes the sum of its weights
  float* const mixed_;   // [query][width]
};

}  // namespace forerun::FORERUN_ISA
