#include "stack.h"

#include <algorithm>
#include <cmath>

#include "checks.h"

namespace forerun {
namespace {

void check_shapes(const StackWeights& weights) {
  int hidden = weights.hidden;
  int64_t head_dim = 2 * std::ssize(weights.frequencies);
  require(head_dim > 0 && weights.kv_heads > 0 && weights.heads > 0 && weights.heads % weights.kv_heads == 0,
          "the attention heads do not divide among the key heads");
  require(hidden > 0 && weights.context > 0, "the model has no width or no context");
  for (const Layer& layer : weights.layers)
    require(std::ssize(layer.attention_norm) == hidden && std::ssize(layer.mlp_norm) == hidden &&
                layer.qkv.inputs == hidden &&
                layer.qkv.outputs == (weights.heads + 2LL * weights.kv_heads) * head_dim &&
                layer.out.inputs == weights.heads * head_dim && layer.out.outputs == hidden &&
                layer.gate_up.inputs == hidden && layer.gate_up.outputs == 2 * round_up(layer.down.inputs, kPanel) &&
                layer.down.inputs == weights.layers[0].down.inputs && layer.down.outputs == hidden,
            "a layer's weights do not fit the model's shape");
}

}  // namespace

Stack::Stack(StackWeights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool)
    : project(kernels, pool, weights.epsilon),
      weights_(std::move(weights)),
      kernels_(kernels),
      pool_(pool),
      head_dim_(2 * weights_.frequencies.size()),
      cache_shape_{static_cast<int>(weights_.layers.size()), weights_.kv_heads, head_dim_, half_cache} {
  check_shapes(weights_);
  for (Layer& layer : weights_.layers)
    layer.attention_norm = padded_gains(layer.attention_norm), layer.mlp_norm = padded_gains(layer.mlp_norm);
}

void Stack::check(const std::vector<TreeInput>& trees, int vocabulary) const {
  size_t rows = 0;
  for (const TreeInput& tree : trees) {
    require(tree.cache && tree.cache->shape() == cache_shape_, "a cache belongs to another model");
    require(std::ranges::count(trees, tree.cache, &TreeInput::cache) == 1, "a cache appears twice in one pass");
    require_tree(tree.parents, tree.tokens.size());
    require_tokens(tree.tokens, vocabulary);
    require(tree.scored >= 0 && tree.scored <= std::ssize(tree.tokens),
            "more nodes are to be scored than the tree has");
    rows += tree.tokens.size();
  }
  require(rows > 0 && rows <= kMaxRows, "a pass takes from 1 to 1024 nodes");
}

void Stack::begin(const std::vector<TreeInput>& trees, int vocabulary) {
  check(trees, vocabulary);
  for (auto* list : {&first_rows_, &depths_, &trunks_, &scored_}) list->clear();
  attention_tasks_.clear();
  int slots = 0;
  for (int index = 0; index < std::ssize(trees); ++index) {
    const TreeInput& tree = trees[index];
    int first = rows(), nodes = tree.tokens.size();
    first_rows_.push_back(first);
    hidden.reserve(first + nodes, width());
    for (int node = 0; node < nodes; ++node) {
      int parent = first + tree.parents[node], depth = node ? depths_[parent] + 1 : 0;
      require(tree.cache->length() + depth < weights_.context, "a node lies past the end of the context");
      depths_.push_back(depth);
      trunks_.push_back(depth == node ? node + 1 : trunks_[parent]);
      if (node >= nodes - tree.scored) scored_.push_back(first + node);
    }
    tree.cache->reserve(nodes);
    slots = std::max(slots, tree.cache->length() + nodes);
    plan_attention(index, nodes, ceil_div(pool_.size(), trees.size()));
  }

  scored.reserve(scored_rows(), width());
  if (weights_.layers.empty()) return;
  const Layer& layer = weights_.layers[0];
  qkv_.reserve(rows(), layer.qkv.outputs);
  attended_.reserve(rows(), layer.out.inputs);
  gated_.reserve(rows(), layer.down.inputs);
  turns_.reserve(rows(), head_dim_);
  attention_scratch_.reserve(pool_.size(), attention_scratch(slots, head_dim_));
  set_turns(trees);
}

void Stack::run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll) {
  bool narrowed = false;
  for (int index = 0; index < cache_shape_.layers; ++index) {
    const Layer& layer = weights_.layers[index];
    project(hidden, rows(), layer.attention_norm.data(), layer.qkv, Epilogue::store, qkv_);
    attend(trees, index);
    // Later nodes need only the last layer's keys and values, and those are stored by now.
    narrowed = finish == Finish::scored_nodes && index + 1 == cache_shape_.layers;
    if (narrowed) gather_scored(hidden, scored, width()), gather_scored(attended_, attended_, layer.out.inputs);
    finish_layer(layer, narrowed ? scored : hidden, narrowed ? scored_rows() : rows());
    poll();
  }
  if (!narrowed) gather_scored(hidden, scored, width());
  for (const TreeInput& tree : trees) tree.cache->hold(tree.parents);
}

void Stack::finish_layer(const Layer& layer, Rows& residual, int count) {
  project(attended_, count, nullptr, layer.out, Epilogue::add, residual);
  project(residual, count, layer.mlp_norm.data(), layer.gate_up, Epilogue::gate, gated_);
  project(gated_, count, nullptr, layer.down, Epilogue::add, residual);
}

void Stack::gather_scored(Rows& from, Rows& to, int width) {
  for (int index = 0; index < scored_rows(); ++index)
    if (from[scored_[index]] != to[index]) std::copy_n(from[scored_[index]], width, to[index]);
}

// Queries that share keys stay together, so that the cache is read once, except where a thread's share ends.
void Stack::plan_attention(int tree, int nodes, int threads) {
  int64_t per_head = int64_t{nodes} * (weights_.heads / weights_.kv_heads), total = per_head * weights_.kv_heads;
  for (int64_t thread = 1, query = 0; thread <= threads; ++thread)
    for (int64_t end = total * thread / threads; query < end;) {
      int first = query % per_head, left = std::min(end - query, per_head - first);
      int count = ceil_div(left, ceil_div(left, kMaxQueries));
      attention_tasks_.push_back({tree, static_cast<int>(query / per_head), first, count});
      query += count;
    }
}

void Stack::set_turns(const std::vector<TreeInput>& trees) {
  pool_.run(rows(), [&](int row, int) {
    int index = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
    float position = trees[index].cache->length() + depths_[row];
    for (int i = 0; i < head_dim_ / 2; ++i) {
      double angle = position * weights_.frequencies[i];
      turns_[row][i] = std::cos(angle);
      turns_[row][head_dim_ / 2 + i] = std::sin(angle);
    }
  });
}

void Stack::attend(const std::vector<TreeInput>& trees, int layer) {
  int heads = weights_.heads, kv_heads = weights_.kv_heads, group = heads / kv_heads;
  pool_.run(trees.size() * kv_heads, [&](int task, int) {
    const TreeInput& tree = trees[task / kv_heads];
    int head = task % kv_heads;
    HeadCache cache = tree.cache->head(layer, head);
    for (int node = 0; node < std::ssize(tree.tokens); ++node) {
      int row = first_rows_[task / kv_heads] + node;
      float* key = qkv_[row] + (heads + head) * head_dim_;
      for (int query = head * group; query < (head + 1) * group; ++query)
        kernels_.rotate(qkv_[row] + query * head_dim_, turns_[row], head_dim_);
      kernels_.rotate(key, turns_[row], head_dim_);
      kernels_.store_slot(cache, tree.cache->length() + node, key, key + kv_heads * head_dim_);
    }
  });
  pool_.run(attention_tasks_.size(), [&](int index, int thread) {
    const AttentionTask& task = attention_tasks_[index];
    const TreeInput& tree = trees[task.tree];
    int row = first_rows_[task.tree], column = task.head * group * head_dim_;
    kernels_.attend({
        .cache = tree.cache->head(layer, task.head),
        .tree = {tree.cache->length(), tree.parents.data(), &depths_[row], &trunks_[row]},
        .group = group,
        .first_query = task.first_query,
        .query_count = task.query_count,
        .queries = qkv_[row] + column,
        .query_stride = qkv_.stride(),
        .out = attended_[row] + column,
        .out_stride = attended_.stride(),
        .scratch = attention_scratch_[thread],
    });
  });
}

}  // namespace forerun
