#include "layers/self_attention.h"

#include <algorithm>
#include <cmath>

namespace forerun {
namespace {

constexpr int kLongContext = 1024;  // from here on, reading the cache once repays two more loops

void fill_cos_sin(const Rotary& rotary, bool is_long, float position, float* cos_sin) {
  const std::vector<float>& inv_freq =
      is_long && !rotary.long_inv_freq.empty() ? rotary.long_inv_freq : rotary.inv_freq;
  for (size_t i = 0, pairs = inv_freq.size(); i < pairs; ++i) {
    double angle = position * inv_freq[i];
    cos_sin[i] = std::cos(angle) * rotary.scale;
    cos_sin[pairs + i] = std::sin(angle) * rotary.scale;
  }
}

}  // namespace

SelfAttention::SelfAttention(const StackWeights& weights, bool sliding, const Kernels& kernels, ThreadPool& pool)
    : kernels_(kernels),
      pool_(pool),
      shape_(weights.shapes[sliding]),
      sliding_(sliding),
      borrows_(weights.borrowed.has_value()),
      heads_(weights.heads),
      gate_width_(weights.gate_width(shape_)),
      epsilon_(weights.epsilon),
      scale_(weights.attention_scale),
      value_norm_(weights.value_norm ? shape_.head_dim : 0, 1) {}

void SelfAttention::plan(const PassLayout& pass) {
  rope_tasks_.clear(), tasks_.clear(), head_tasks_.clear();
  for (int index = 0; const PassLayout::Tree& tree : pass.trees) {
    plan_rope(index, tree);
    plan_attention(index, tree, ceil_div(pool_.size(), pass.trees.size()), tasks_);
    plan_attention(index++, tree, 1, head_tasks_);
  }
  attended.reserve(pass.rows(), heads_ * shape_.head_dim);
  cos_sin_.reserve(pass.rows(), shape_.head_dim);
  scratch_.reserve(pool_.size(), attention_scratch(shape_.head_dim));
  scores_.reserve(pool_.size(), attention_scores(pass.slots));
  pool_.run(pass.rows(), [&](int row, int) {
    fill_cos_sin(shape_.rotary, pass.caches[row]->is_long, pass.positions[row], cos_sin_[row]);
  });
}

void SelfAttention::run(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection) {
  rope_and_store_kv(pass, layer, cache_layer, projection, true);
  attend(pass, layer, cache_layer, projection);
  if (gate_width_)
    pool_.run(pass.rows(),
              [&](int row, int) { kernels_.gate(attended[row], projection[row], gate_width_, Gate::sigmoid); });
}

// The keys of a panel share their cache lines, so tasks end where panels do.
void SelfAttention::plan_rope(int index, const PassLayout::Tree& tree) {
  int past = tree.layout.past;
  for (int head = 0; head < shape_.kv_heads; ++head)
    for (int node = tree.first_node, end; node < tree.nodes; node = end) {
      end = std::min<int>(tree.nodes, round_up(past + node + 1, kPanel) - past);
      rope_tasks_.push_back({index, head, node, end});
    }
}

// Queries that share keys stay together, so that the cache is read once, except where a thread's share ends.
void SelfAttention::plan_attention(int index, const PassLayout::Tree& tree, int threads,
                                   std::vector<Task>& tasks) const {
  int group = heads_ / shape_.kv_heads;
  int64_t per_head = int64_t{tree.nodes - tree.first_node} * group, total = per_head * shape_.kv_heads;
  for (int64_t thread = 1, query = 0; thread <= threads; ++thread)
    for (int64_t end = total * thread / threads; query < end;) {
      int first = query % per_head, left = std::min(end - query, per_head - first);
      int count = ceil_div(left, ceil_div(left, kMaxQueries));
      tasks.push_back({index, static_cast<int>(query / per_head), tree.first_node * group + first, count});
      query += count;
    }
}

// Applies the bias and the norm to one of a row's heads, where the layer has them.
void SelfAttention::bias_and_norm(const Layer& layer, float* heads, int head, const std::vector<float>& norm) const {
  int size = shape_.head_dim;
  float* values = heads + head * size;
  if (!layer.qkv_bias.empty())
    for (int i = 0; i < size; ++i) values[i] += layer.qkv_bias[head * size + i];
  rms_norm(kernels_, values, size, norm, epsilon_);
}

void SelfAttention::rope_and_store_kv(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection,
                                      bool queries) {
  const Rotary& rotary = shape_.rotary;
  int size = shape_.head_dim, group = heads_ / shape_.kv_heads, pairs = layer.rotates * rotary.inv_freq.size();
  pool_.run(rope_tasks_.size(), [&](int task, int) {
    auto [tree_index, head, first_node, end_node] = rope_tasks_[task];
    const PassLayout::Tree& tree = pass.trees[tree_index];
    HeadCache cache = tree.cache->head(sliding_, cache_layer, head);
    for (int node = first_node, key = heads_ + head, value = key + shape_.kv_heads; node < end_node; ++node) {
      float *heads = projection[tree.row_of(node)] + gate_width_, *cos_sin = cos_sin_[tree.row_of(node)];
      for (int query = head * group; queries && query < (head + 1) * group; ++query) {
        bias_and_norm(layer, heads, query, layer.query_norm);
        kernels_.rope(heads + query * size, cos_sin, pairs);
      }
      if (int periods = pass.positions[tree.row_of(node)] / rotary.period; queries && periods && rotary.query_growth) {
        float factor = 1 + rotary.query_growth * std::log1p(double(periods));
        for (float& value : std::span(heads + head * group * size, group * size)) value *= factor;
      }
      if (layer.projects == Projects::queries) continue;
      if (layer.projects == Projects::keys) std::copy_n(heads + key * size, size, heads + value * size);
      bias_and_norm(layer, heads, key, layer.key_norm);
      bias_and_norm(layer, heads, value, value_norm_);
      kernels_.rope(heads + key * size, cos_sin, pairs);
      kernels_.store_kv(cache, tree.layout.past + node, heads + key * size, heads + value * size);
    }
  });
}

void SelfAttention::attend(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection) {
  int group = heads_ / shape_.kv_heads, window = shape_.window;
  auto run = [&](const Task& task, int thread, float* scores, Stage stage, int piece, int pieces) {
    const PassLayout::Tree& tree = pass.trees[task.tree];
    int column = task.head * group * shape_.head_dim, own_nodes = shape_.bidirectional ? tree.nodes : kOwnPath;
    kernels_.attend({
        .cache = tree.cache->head(sliding_, cache_layer, task.head),
        .tree = tree.layout,
        .seen_nodes = borrows_ ? 0 : own_nodes,
        .window = window,
        .scale = scale_,
        .sinks = layer.sinks.empty() ? nullptr : &layer.sinks[task.head * group],
        .group = group,
        .first_query = task.first_query,
        .query_count = task.query_count,
        .first_node = tree.first_node,
        .queries = projection[tree.first_row] + gate_width_ + column,
        .query_stride = projection.stride(),
        .out = attended[tree.first_row] + column,
        .out_stride = attended.stride(),
        .scratch = scratch_[thread],
        .scores = scores,
        .stage = stage,
        .piece = piece,
        .pieces = pieces,
    });
  };
  int heads = head_tasks_.size();
  if (heads >= pool_.size() || (window ? std::min(window, pass.slots) : pass.slots) < kLongContext)
    return pool_.run(tasks_.size(),
                     [&](int index, int thread) { run(tasks_[index], thread, scores_[thread], Stage::all, 0, 1); });
  // With a thread for only some of its queries, each key and value would be read many times over.
  int pieces = pool_.size() % heads ? ceil_div(2 * pool_.size(), heads) : pool_.size() / heads;
  for (Stage stage : {Stage::score, Stage::weigh, Stage::mix})
    pool_.run(heads * pieces, [&](int index, int thread) {
      run(head_tasks_[index / pieces], thread, scores_[index / pieces], stage, index % pieces, pieces);
    });
}

}  // namespace forerun
