#include "layers/decoder_stack.h"

#include <algorithm>
#include <cmath>

#include "checks.h"

namespace forerun {
namespace {

constexpr int kLongContext = 1024;  // from here on, reading the cache once repays two more loops

int64_t qkv_width(const StackWeights& weights) { return (weights.heads + 2LL * weights.kv_heads) * weights.head_dim; }

bool absent_or(const std::vector<float>& values, int64_t size) { return values.empty() || std::ssize(values) == size; }

bool attention_fits(const Layer& layer, const StackWeights& weights) {
  int hidden = weights.hidden;
  int64_t projected = 0;
  for (const Matrix& piece : layer.qkv) projected += piece.inputs == hidden ? piece.outputs : qkv_width(weights) + 1;
  return std::ssize(layer.attention_norm) == hidden && layer.window >= 0 && projected == qkv_width(weights) &&
         absent_or(layer.qkv_bias, projected) && absent_or(layer.query_norm, weights.head_dim) &&
         absent_or(layer.key_norm, weights.head_dim) && layer.out.inputs == int64_t{weights.heads} * weights.head_dim &&
         layer.out.outputs == hidden && absent_or(layer.out_norm, hidden);
}

bool mlp_fits(const Layer& layer, const StackWeights& weights) {
  // The scratch rows are padded for one width, so layers of one kind must agree.
  auto same_kind = [&](const Layer& other) { return other.router.has_value() == layer.router.has_value(); };
  int hidden = weights.hidden, inner = std::ranges::find_if(weights.layers, same_kind)->down.inputs;
  auto height = [&](int rows) {
    return layer.router ? int64_t{layer.router->matrix.outputs} * round_up(rows, kPanel) : rows;
  };
  auto is_gate_up = [&](const Matrix& matrix) {
    return matrix.inputs == hidden &&
           matrix.outputs == height(layer.gate_up.size() == 1 ? 2 * round_up(inner, kPanel) : inner);
  };
  auto routes = [&](const Router& router) {
    return std::ssize(router.norm) == hidden && router.matrix.inputs == hidden && router.used > 0 &&
           router.used <= std::min(kMaxTopK, router.matrix.outputs) && layer.down_norm.empty();
  };
  return std::ssize(layer.mlp_norm) == hidden && absent_or(layer.down_norm, hidden) &&
         (layer.gate_up.size() == 1 || layer.gate_up.size() == 2) && std::ranges::all_of(layer.gate_up, is_gate_up) &&
         layer.down.inputs == inner && layer.down.outputs == height(hidden) && (!layer.router || routes(*layer.router));
}

void check_shapes(const StackWeights& weights) {
  require(weights.kv_heads > 0 && weights.heads > 0 && weights.heads % weights.kv_heads == 0,
          "the attention heads do not divide among the key heads");
  require(weights.hidden > 0 && weights.head_dim > 0 && weights.max_context > 0,
          "the model has no width or no context");
  for (const Rotary* rotary : {&weights.rotary, &weights.window_rotary})
    require(2 * std::ssize(rotary->inv_freq) <= weights.head_dim, "the rotary embedding is wider than a head");
  for (const Layer& layer : weights.layers)
    require(attention_fits(layer, weights) && mlp_fits(layer, weights),
            "a layer's weights do not fit the model's shape");
}

void fill_cos_sin(const Rotary& rotary, float position, float* cos_sin) {
  for (size_t i = 0, pairs = rotary.inv_freq.size(); i < pairs; ++i) {
    double angle = position * rotary.inv_freq[i];
    cos_sin[i] = std::cos(angle) * rotary.scale;
    cos_sin[pairs + i] = std::sin(angle) * rotary.scale;
  }
}

}  // namespace

DecoderStack::DecoderStack(StackWeights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool)
    : linear(kernels, pool, weights.epsilon, weights.activation),
      weights_(std::move(weights)),
      kernels_(kernels),
      pool_(pool),
      head_dim_(weights_.head_dim),
      cache_shape_{static_cast<int>(weights_.layers.size()), weights_.kv_heads, head_dim_, half_cache} {
  check_shapes(weights_);
  for (Layer& layer : weights_.layers) {
    layer.attention_norm = padded_gains(layer.attention_norm), layer.mlp_norm = padded_gains(layer.mlp_norm);
    if (layer.router) layer.router->norm = padded_gains(layer.router->norm);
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
  rope_tasks_.clear(), attention_tasks_.clear(), head_tasks_.clear();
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
    tree.cache->reserve(nodes);
    slots_ = std::max(slots_, tree.cache->length() + nodes);
    plan_rope(index, tree);
    plan_attention(index, tree, ceil_div(pool_.size(), trees.size()), attention_tasks_);
    plan_attention(index, tree, 1, head_tasks_);
  }

  outputs.reserve(n_outputs(), width());
  if (weights_.layers.empty()) return;
  const Layer& layer = weights_.layers[0];
  qkv_.reserve(rows(), qkv_width(weights_) + kPanel);  // the last piece may start within a panel
  attended_.reserve(rows(), layer.out.inputs);
  cos_sin_.reserve(rows(), head_dim_);
  window_cos_sin_.reserve(rows(), head_dim_);
  attention_scratch_.reserve(pool_.size(), attention_scratch(head_dim_));
  scores_.reserve(pool_.size(), attention_scores(slots_));
  compute_rope(trees);
}

void DecoderStack::run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll) {
  bool narrowed = false;
  for (int index = 0; index < cache_shape_.layers; ++index) {
    const Layer& layer = weights_.layers[index];
    for (float* column = qkv_[0]; const Matrix& piece : layer.qkv) {  // each overwrites the padding of the last
      linear(hidden, rows(), layer.attention_norm.data(), piece, Epilogue::store, {column, qkv_.stride()});
      column += piece.outputs;
    }
    rope_and_store_kv(trees, index);
    attend(trees, index);
    // Later nodes need only the last layer's keys and values, and those are stored by now.
    narrowed = finish == Finish::output_nodes && index + 1 == cache_shape_.layers;
    if (narrowed) gather_outputs(hidden, outputs, width()), gather_outputs(attended_, attended_, layer.out.inputs);
    finish_layer(layer, narrowed ? outputs : hidden, narrowed ? n_outputs() : rows());
    poll();
  }
  if (!narrowed) gather_outputs(hidden, outputs, width());
  for (const TreeInput& tree : trees) tree.cache->set_tree(tree.parents);
}

void DecoderStack::finish_layer(const Layer& layer, Rows& residual, int count) {
  add_to_residual(attended_, count, layer.out, layer.out_norm, residual);
  if (layer.router)
    return experts_.add(linear, *layer.router, layer.mlp_norm.data(), layer.gate_up, layer.down,
                        weights_.residual_scale, residual, count);
  gated_.reserve(count, layer.down.inputs);
  bool apart = layer.gate_up.size() == 2;
  if (apart) linear(residual, count, layer.mlp_norm.data(), layer.gate_up[0], Epilogue::store, gated_);
  linear(residual, count, layer.mlp_norm.data(), layer.gate_up.back(), apart ? Epilogue::gate_by_out : Epilogue::gate,
         gated_);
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
  float* values = qkv_[row] + head * head_dim_;
  if (!layer.qkv_bias.empty())
    for (int i = 0; i < head_dim_; ++i) values[i] += layer.qkv_bias[head * head_dim_ + i];
  if (!norm.empty()) {
    float factor = kernels_.inverse_rms(values, head_dim_, weights_.epsilon);
    for (int i = 0; i < head_dim_; ++i) values[i] = values[i] * factor * norm[i];
  }
  return values;
}

void DecoderStack::rope_and_store_kv(const std::vector<TreeInput>& trees, int index) {
  const Layer& layer = weights_.layers[index];
  int heads = weights_.heads, kv_heads = weights_.kv_heads, group = heads / kv_heads;
  int pairs = (layer.window ? weights_.window_rotary : weights_.rotary).inv_freq.size();
  Rows& cos_sin = layer.window ? window_cos_sin_ : cos_sin_;
  pool_.run(rope_tasks_.size(), [&](int task, int) {
    auto [tree_index, head, first_node, end_node] = rope_tasks_[task];
    const TreeInput& tree = trees[tree_index];
    HeadCache cache = tree.cache->head(index, head);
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

void DecoderStack::attend(const std::vector<TreeInput>& trees, int layer) {
  int group = weights_.heads / weights_.kv_heads;
  int window = weights_.layers[layer].window;
  auto run = [&](const AttentionTask& task, int thread, float* scores, Stage stage, int piece, int pieces) {
    const TreeInput& tree = trees[task.tree];
    int row = first_rows_[task.tree], root = first_nodes_[task.tree], column = task.head * group * head_dim_;
    kernels_.attend({
        .cache = tree.cache->head(layer, task.head),
        .tree = {tree.cache->length(), tree.parents.data(), &depths_[root], &prefix_lengths_[root]},
        .window = window,
        .scale = weights_.attention_scale,
        .group = group,
        .first_query = task.first_query,
        .query_count = task.query_count,
        .first_node = tree.computed,
        .queries = qkv_[row] + column,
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
