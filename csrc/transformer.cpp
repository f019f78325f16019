#include "transformer.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace forerun {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void check_shapes(const Weights& weights) {
  int hidden = weights.embedding.inputs;
  int64_t head_dim = 2 * std::ssize(weights.frequencies);
  require(head_dim > 0 && weights.kv_heads > 0 && weights.heads > 0 && weights.heads % weights.kv_heads == 0,
          "the attention heads do not divide among the key heads");
  require(!weights.layers.empty() && weights.context > 0, "the model has no layers or no context");
  require(weights.head.inputs == hidden && weights.head.outputs == weights.embedding.outputs &&
              std::ssize(weights.final_norm) == hidden,
          "the output head does not fit the embedding");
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

void Transformer::Rows::reserve(int rows, size_t width) {
  stride_ = (width + kBlock - 1) / kBlock * kBlock + kPanel;  // never a power of two, which would thrash the cache
  lines_.resize(std::max(lines_.size(), rows * stride_ / kPanel));
}

Transformer::Transformer(Weights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool)
    : weights_(std::move(weights)),
      kernels_(kernels),
      pool_(pool),
      head_dim_(2 * weights_.frequencies.size()),
      cache_shape_{static_cast<int>(weights_.layers.size()), weights_.kv_heads, head_dim_, half_cache} {
  check_shapes(weights_);
  size_t padded = round_up(weights_.embedding.inputs, kBlock);
  weights_.final_norm.resize(padded);
  for (Layer& layer : weights_.layers) layer.attention_norm.resize(padded), layer.mlp_norm.resize(padded);
}

void Transformer::forward(const std::vector<TreeInput>& trees, std::span<float> logits,
                          const std::function<void()>& poll) {
  check(trees, logits.size());
  lay_out(trees);
  embed(trees);
  for (int index = 0; index < cache_shape_.layers; ++index) {
    const Layer& layer = weights_.layers[index];
    project(hidden_, all_rows_, layer.attention_norm.data(), layer.qkv, Epilogue::store, qkv_[0], qkv_.stride());
    attend(trees, index);
    project(attended_, all_rows_, nullptr, layer.out, Epilogue::add, hidden_[0], hidden_.stride());
    project(hidden_, all_rows_, layer.mlp_norm.data(), layer.gate_up, Epilogue::gate, gated_[0], gated_.stride());
    project(gated_, all_rows_, nullptr, layer.down, Epilogue::add, hidden_[0], hidden_.stride());
    poll();
  }
  if (!scored_.empty())
    project(hidden_, scored_, weights_.final_norm.data(), weights_.head, Epilogue::store, logits.data(),
            logits_stride());
  for (const TreeInput& tree : trees) tree.cache->hold(tree.parents);
}

void Transformer::check(const std::vector<TreeInput>& trees, size_t logits_size) const {
  size_t rows = 0, scored = 0;
  for (const TreeInput& tree : trees) {
    require(tree.cache && tree.cache->shape() == cache_shape_, "a cache belongs to another model");
    require(std::ranges::count(trees, tree.cache, &TreeInput::cache) == 1, "a cache appears twice in one pass");
    int nodes = static_cast<int>(tree.tokens.size());
    require(nodes > 0 && tree.parents.size() == tree.tokens.size(), "a tree needs a root, and a parent for each token");
    require(tree.scored >= 0 && tree.scored <= nodes, "more nodes are to be scored than the tree has");
    for (int node = 0; node < nodes; ++node) {
      require(tree.tokens[node] >= 0 && tree.tokens[node] < vocabulary(), "a token is outside the vocabulary");
      require(node ? tree.parents[node] >= 0 && tree.parents[node] < node : tree.parents[0] == -1,
              "a parent must come before its children");
    }
    rows += nodes;
    scored += tree.scored;
  }
  require(rows > 0 && rows <= kMaxRows, "a pass takes from 1 to 1024 nodes");
  require(logits_size >= scored * logits_stride(), "the buffer for the logits is too small");
}

void Transformer::lay_out(const std::vector<TreeInput>& trees) {
  for (auto* list : {&first_rows_, &depths_, &trunks_, &all_rows_, &scored_}) list->clear();
  attention_tasks_.clear();
  int slots = 0;
  for (int index = 0; index < std::ssize(trees); ++index) {
    const TreeInput& tree = trees[index];
    int first = all_rows_.size(), nodes = tree.tokens.size();
    first_rows_.push_back(first);
    for (int node = 0; node < nodes; ++node) {
      int parent = first + tree.parents[node], depth = node ? depths_[parent] + 1 : 0;
      require(tree.cache->length() + depth < weights_.context, "a node lies past the end of the context");
      depths_.push_back(depth);
      trunks_.push_back(depth == node ? node + 1 : trunks_[parent]);
      all_rows_.push_back(first + node);
      if (node >= nodes - tree.scored) scored_.push_back(first + node);
    }
    tree.cache->reserve(nodes);
    slots = std::max(slots, tree.cache->length() + nodes);
    plan_attention(index, nodes, ceil_div(pool_.size(), trees.size()));
  }

  int rows = all_rows_.size(), hidden = weights_.embedding.inputs;
  const Layer& layer = weights_.layers[0];
  hidden_.reserve(rows, hidden);
  qkv_.reserve(rows, layer.qkv.outputs);
  attended_.reserve(rows, layer.out.inputs);
  gated_.reserve(rows, layer.down.inputs);
  turns_.reserve(rows, head_dim_);
  encoded_.reserve(rows, std::max({hidden, layer.out.inputs, layer.down.inputs}));
  encoded_scales_.resize(rows);
  attention_scratch_.reserve(pool_.size(), attention_scratch(slots, head_dim_));
}

// Queries that share keys stay together, so that the cache is read once, except where a thread's share ends.
void Transformer::plan_attention(int tree, int nodes, int threads) {
  int64_t per_head = int64_t{nodes} * (weights_.heads / weights_.kv_heads), total = per_head * weights_.kv_heads;
  for (int64_t thread = 1, query = 0; thread <= threads; ++thread)
    for (int64_t end = total * thread / threads; query < end;) {
      int first = query % per_head, left = std::min(end - query, per_head - first);
      int count = ceil_div(left, ceil_div(left, kMaxQueries));
      attention_tasks_.push_back({tree, static_cast<int>(query / per_head), first, count});
      query += count;
    }
}

void Transformer::embed(const std::vector<TreeInput>& trees) {
  pool_.run(all_rows_.size(), [&](int row, int) {
    int index = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
    const TreeInput& tree = trees[index];
    kernels_.unpack_row(weights_.embedding, tree.tokens[row - first_rows_[index]], hidden_[row]);
    float position = tree.cache->length() + depths_[row];
    for (int i = 0; i < head_dim_ / 2; ++i) {
      double angle = position * weights_.frequencies[i];
      turns_[row][i] = std::cos(angle);
      turns_[row][head_dim_ / 2 + i] = std::sin(angle);
    }
  });
}

void Transformer::attend(const std::vector<TreeInput>& trees, int layer) {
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

void Transformer::project(Rows& in, const std::vector<int>& rows, const float* gain, const Matrix& weights,
                          Epilogue epilogue, float* out, size_t stride) {
  EncodedRows encoded{reinterpret_cast<uint8_t*>(encoded_[0]), encoded_scales_.data(), static_cast<int>(rows.size())};
  constexpr int kLeastBlocks = 64;  // fewer are not worth another thread's cache misses
  int blocks = ceil_div(weights.inputs, kBlock);
  int tasks = std::clamp<int64_t>(int64_t{blocks} * encoded.count / kLeastBlocks, 1, std::min(blocks, pool_.size()));
  pool_.run(tasks, [&](int task, int) {
    for (int row = 0; row < encoded.count; ++row)
      kernels_.encode(in[rows[row]], gain, weights.format, blocks * task / tasks, blocks * (task + 1) / tasks, encoded,
                      row);
    // The norm's factor is the same for a whole row, so it can wait until after the product.
    for (int row = task; row < encoded.count; row += tasks)
      encoded_scales_[row] = gain ? kernels_.inverse_rms(in[rows[row]], weights.inputs, weights_.epsilon) : 1;
  });
  Product product{weights, encoded, epilogue, out, stride};
  int panels = ceil_div(weights.outputs, kPanel) / (epilogue == Epilogue::gate ? 2 : 1);
  pool_.run(panels, [&](int panel, int) { kernels_.multiply(product, panel); });
}

}  // namespace forerun
