#include "layers/decoder_stack.h"

#include <algorithm>
#include <cmath>

#include "checks.h"

namespace forerun {
namespace {

constexpr int kLongContext = 1024;  // from here on, reading the cache once repays two more loops

void fill_cos_sin(const Rotary& rotary, float position, float* cos_sin) {
  for (size_t i = 0, pairs = rotary.inv_freq.size(); i < pairs; ++i) {
    double angle = position * rotary.inv_freq[i];
    cos_sin[i] = std::cos(angle) * rotary.scale;
    cos_sin[pairs + i] = std::sin(angle) * rotary.scale;
  }
}

}  // namespace

std::vector<int> new_tokens(const std::vector<TreeInput>& trees) {
  std::vector<int> tokens;
  for (const TreeInput& tree : trees)
    tokens.insert(tokens.end(), tree.tokens.begin() + tree.computed, tree.tokens.end());
  return tokens;
}

DecoderStack::DecoderStack(StackWeights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool)
    : linear(kernels, pool, weights.epsilon, weights.activation),
      weights_(std::move(weights)),
      kernels_(kernels),
      pool_(pool),
      head_dim_(weights_.head_dim),
      cache_shape_{0, weights_.kv_heads, head_dim_, half_cache},
      recurrence_(kernels, pool, weights_.epsilon) {
  weights_.check();
  for (Layer& layer : weights_.layers) {
    layer.attention_norm = padded_gains(layer.attention_norm), layer.mlp_norm = padded_gains(layer.mlp_norm);
    if (layer.router) layer.router->norm = padded_gains(layer.router->norm);
    if (layer.router && layer.router->shared) layer.router->shared->norm = padded_gains(layer.router->shared->norm);
    cache_layers_.push_back(layer.delta ? cache_shape_.recurrent.layers : cache_shape_.layers++);
    if (layer.delta) cache_shape_.recurrent = layer.delta->shape.state(cache_layers_.back() + 1);
  }
}

void DecoderStack::check(const std::vector<TreeInput>& trees, int vocab_size) const {
  size_t rows = 0;
  for (const TreeInput& tree : trees) {
    require(tree.cache && tree.cache->shape() == cache_shape_, "a cache belongs to another model");
    require(std::ranges::count(trees, tree.cache, &TreeInput::cache) == 1, "a cache appears twice in one pass");
    require_tree(tree.parents, tree.tokens.size());
    require_tokens(tree.tokens, vocab_size);
    require(tree.computed >= 0 && tree.rows() > 0 && tree.cache->holds(std::span(tree.parents).first(tree.computed)),
            "a tree that is extended must start as the cache's last one, and have new nodes");
    require(tree.n_logits >= 0 && tree.n_logits <= tree.rows(), "more nodes are to be scored than the tree has");
    rows += tree.tokens.size();
  }
  require(rows > 0 && rows <= kMaxRows, "a pass takes from 1 to 1024 nodes");
}

void DecoderStack::begin(const std::vector<TreeInput>& trees, int vocab_size) {
  check(trees, vocab_size);
  for (auto* list : {&first_rows_, &first_nodes_, &depths_, &prefix_lengths_, &output_rows_}) list->clear();
  rope_tasks_.clear(), attention_tasks_.clear(), head_tasks_.clear(), recurrence_.clear();
  slots_ = rows_ = 0;
  for (int index = 0; index < std::ssize(trees); ++index) {
    const TreeInput& tree = trees[index];
    int first = depths_.size(), nodes = tree.tokens.size();
    first_nodes_.push_back(first), first_rows_.push_back(rows_);
    rows_ += tree.rows();
    hidden.reserve(rows_, width());
    for (int node = 0; node < nodes; ++node) {
      int parent = first + tree.parents[node], depth = node ? depths_[parent] + 1 : 0;
      require(tree.cache->length() + depth < weights_.max_context, "a node lies past the end of the context");
      depths_.push_back(depth);
      prefix_lengths_.push_back(depth == node ? node + 1 : prefix_lengths_[parent]);
      if (node >= nodes - tree.n_logits) output_rows_.push_back(rows_ - nodes + node);
    }
    tree.cache->reserve(nodes, tree.computed);
    if (cache_shape_.recurrent.layers) recurrence_.add(tree.cache->recurrent, tree.parents, tree.computed);
    slots_ = std::max(slots_, tree.cache->length() + nodes);
    plan_rope(index, tree);
    plan_attention(index, tree, ceil_div(pool_.size(), trees.size()), attention_tasks_);
    plan_attention(index, tree, 1, head_tasks_);
  }

  outputs.reserve(n_outputs(), width());
  if (weights_.layers.empty()) return;
  attended_.reserve(rows(), weights_.heads * head_dim_);
  cos_sin_.reserve(rows(), head_dim_);
  window_cos_sin_.reserve(rows(), head_dim_);
  attention_scratch_.reserve(pool_.size(), attention_scratch(head_dim_));
  scores_.reserve(pool_.size(), attention_scores(slots_));
  compute_rope(trees);
}

void DecoderStack::run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll) {
  bool narrowed = false;
  for (int index = 0; index < std::ssize(weights_.layers); ++index) {
    const Layer& layer = weights_.layers[index];
    Rows& mixed = mix(trees, index);
    // Later nodes need only the last layer's keys and values, and those are stored by now.
    narrowed = finish == Finish::output_nodes && index + 1 == std::ssize(weights_.layers);
    if (narrowed) gather_outputs(hidden, outputs, width()), gather_outputs(mixed, mixed, layer.out.inputs);
    finish_layer(layer, mixed, narrowed ? outputs : hidden, narrowed ? n_outputs() : rows());
    poll();
  }
  if (!narrowed) gather_outputs(hidden, outputs, width());
  for (const TreeInput& tree : trees) tree.cache->set_tree(tree.parents);
}

void DecoderStack::commit(KvCache& cache, const std::vector<int>& path) {
  require(cache.shape() == cache_shape_, "a cache belongs to another model");
  cache.check_path(path);
  std::vector<const DeltaNet*> nets;
  for (const Layer& layer : weights_.layers)
    if (layer.delta) nets.push_back(&*layer.delta);
  if (!nets.empty() && !path.empty()) recurrence_.commit(nets, cache.recurrent, path);
  cache.commit(path, pool_);
}

// The part of a layer in which tokens meet, up to its output projection.
Rows& DecoderStack::mix(const std::vector<TreeInput>& trees, int index) {
  const Layer& layer = weights_.layers[index];
  qkv_.reserve(rows(), weights_.projected_width(layer) + kPanel);   // the last piece may start within a panel
  for (float* column = qkv_[0]; const Matrix& piece : layer.qkv) {  // each overwrites the padding of the last
    linear(hidden, rows(), layer.attention_norm.data(), piece, Epilogue::store, {column, qkv_.stride()});
    column += piece.outputs;
  }
  if (layer.delta) {
    recurrence_.run(*layer.delta, cache_layers_[index], qkv_);
    return recurrence_.mixed;
  }
  rope_and_store_kv(trees, layer, cache_layers_[index]);
  attend(trees, layer.window, cache_layers_[index]);
  if (weights_.gated_attention)
    pool_.run(rows(), [&](int row, int) { kernels_.gate(attended_[row], qkv_[row], layer.out.inputs, Gate::sigmoid); });
  return attended_;
}

void DecoderStack::finish_layer(const Layer& layer, Rows& mixed, Rows& residual, int count) {
  add_to_residual(mixed, count, layer.out, layer.out_norm, residual);
  if (layer.router)
    return experts_.add(linear, *layer.router, layer.mlp_norm.data(), layer.gate_up, layer.down,
                        weights_.residual_scale, residual, count);
  gated_.reserve(count, layer.down.inputs);
  linear.gated(residual, count, layer.mlp_norm.data(), layer.gate_up, gated_);
  add_to_residual(gated_, count, layer.down, layer.down_norm, residual);
}

void DecoderStack::add_to_residual(Rows& in, int count, const Matrix& weights, const std::vector<float>& norm,
                                   Rows& residual) {
  if (norm.empty()) return linear(in, count, nullptr, weights, Epilogue::add, residual, weights_.residual_scale);
  branch_.reserve(count, width());
  linear(in, count, nullptr, weights, Epilogue::store, branch_);
  pool_.run(count, [&](int row, int) {
    float *branch = branch_[row], *sum = residual[row];
    float factor = weights_.residual_scale * kernels_.inverse_rms(branch, width(), weights_.epsilon);
    for (size_t i = 0; i < norm.size(); ++i) sum[i] += branch[i] * factor * norm[i];
  });
}

void DecoderStack::gather_outputs(Rows& from, Rows& to, int width) {
  for (int index = 0; index < n_outputs(); ++index)
    if (from[output_rows_[index]] != to[index]) std::copy_n(from[output_rows_[index]], width, to[index]);
}

// The keys of a panel share their cache lines, so tasks end where panels do.
void DecoderStack::plan_rope(int index, const TreeInput& tree) {
  int past = tree.cache->length(), nodes = tree.tokens.size();
  for (int head = 0; head < weights_.kv_heads; ++head)
    for (int node = tree.computed, end; node < nodes; node = end) {
      end = std::min<int>(nodes, round_up(past + node + 1, kPanel) - past);
      rope_tasks_.push_back({index, head, node, end});
    }
}

// Queries that share keys stay together, so that the cache is read once, except where a thread's share ends.
void DecoderStack::plan_attention(int index, const TreeInput& tree, int threads,
                                  std::vector<AttentionTask>& tasks) const {
  int group = weights_.heads / weights_.kv_heads;
  int64_t per_head = int64_t{tree.rows()} * group, total = per_head * weights_.kv_heads;
  for (int64_t thread = 1, query = 0; thread <= threads; ++thread)
    for (int64_t end = total * thread / threads; query < end;) {
      int first = query % per_head, left = std::min(end - query, per_head - first);
      int count = ceil_div(left, ceil_div(left, kMaxQueries));
      tasks.push_back({index, static_cast<int>(query / per_head), tree.computed * group + first, count});
      query += count;
    }
}

void DecoderStack::compute_rope(const std::vector<TreeInput>& trees) {
  pool_.run(rows(), [&](int row, int) {
    int index = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
    int node = trees[index].computed + row - first_rows_[index];
    float position = trees[index].cache->length() + depths_[first_nodes_[index] + node];
    fill_cos_sin(weights_.rotary, position, cos_sin_[row]);
    if (weights_.window_rotary == weights_.rotary)
      std::copy_n(cos_sin_[row], head_dim_, window_cos_sin_[row]);
    else
      fill_cos_sin(weights_.window_rotary, position, window_cos_sin_[row]);
  });
}

// Applies the bias and the QK norm to one head of a row, where the layer has them.
float* DecoderStack::bias_and_norm(const Layer& layer, int row, int head, const std::vector<float>& norm) {
  float* values = qkv_[row] + weights_.gate_width() + head * head_dim_;
  if (!layer.qkv_bias.empty())
    for (int i = 0; i < head_dim_; ++i) values[i] += layer.qkv_bias[head * head_dim_ + i];
  if (!norm.empty()) {
    float factor = kernels_.inverse_rms(values, head_dim_, weights_.epsilon);
    for (int i = 0; i < head_dim_; ++i) values[i] = values[i] * factor * norm[i];
  }
  return values;
}

void DecoderStack::rope_and_store_kv(const std::vector<TreeInput>& trees, const Layer& layer, int cache_layer) {
  int heads = weights_.heads, kv_heads = weights_.kv_heads, group = heads / kv_heads;
  int pairs = (layer.window ? weights_.window_rotary : weights_.rotary).inv_freq.size();
  Rows& cos_sin = layer.window ? window_cos_sin_ : cos_sin_;
  pool_.run(rope_tasks_.size(), [&](int task, int) {
    auto [tree_index, head, first_node, end_node] = rope_tasks_[task];
    const TreeInput& tree = trees[tree_index];
    HeadCache cache = tree.cache->head(cache_layer, head);
    for (int node = first_node; node < end_node; ++node) {
      int row = first_rows_[tree_index] + node - tree.computed;
      for (int query = head * group; query < (head + 1) * group; ++query)
        kernels_.rope(bias_and_norm(layer, row, query, layer.query_norm), cos_sin[row], pairs);
      float* key = bias_and_norm(layer, row, heads + head, layer.key_norm);
      kernels_.rope(key, cos_sin[row], pairs);
      kernels_.store_kv(cache, tree.cache->length() + node, key,
                        bias_and_norm(layer, row, heads + kv_heads + head, {}));
    }
  });
}

void DecoderStack::attend(const std::vector<TreeInput>& trees, int window, int cache_layer) {
  int group = weights_.heads / weights_.kv_heads;
  auto run = [&](const AttentionTask& task, int thread, float* scores, Stage stage, int piece, int pieces) {
    const TreeInput& tree = trees[task.tree];
    int row = first_rows_[task.tree], root = first_nodes_[task.tree], column = task.head * group * head_dim_;
    kernels_.attend({
        .cache = tree.cache->head(cache_layer, task.head),
        .tree = {tree.cache->length(), tree.parents.data(), &depths_[root], &prefix_lengths_[root]},
        .window = window,
        .scale = weights_.attention_scale,
        .group = group,
        .first_query = task.first_query,
        .query_count = task.query_count,
        .first_node = tree.computed,
        .queries = qkv_[row] + weights_.gate_width() + column,
        .query_stride = qkv_.stride(),
        .out = attended_[row] + column,
        .out_stride = attended_.stride(),
        .scratch = attention_scratch_[thread],
        .scores = scores,
        .stage = stage,
        .piece = piece,
        .pieces = pieces,
    });
  };
  int heads = head_tasks_.size();
  if (heads >= pool_.size() || (window ? std::min(window, slots_) : slots_) < kLongContext)
    return pool_.run(attention_tasks_.size(), [&](int index, int thread) {
      run(attention_tasks_[index], thread, scores_[thread], Stage::all, 0, 1);
    });
  // With a thread for only some of its queries, each key and value would be read many times over.
  int pieces = pool_.size() % heads ? ceil_div(2 * pool_.size(), heads) : pool_.size() / heads;
  for (Stage stage : {Stage::score, Stage::weigh, Stage::mix})
    pool_.run(heads * pieces, [&](int index, int thread) {
      run(head_tasks_[index / pieces], thread, scores_[index / pieces], stage, index % pieces, pieces);
    });
}

}  // namespace forerun
