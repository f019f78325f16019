#include "layers/decoder_stack.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checks.h"

namespace forerun {

DecoderStack::DecoderStack(StackWeights weights, CacheType cache_type, const Kernels& kernels, ThreadPool& pool)
    : linear(kernels, pool, weights.epsilon, weights.activation),
      weights_(std::move(weights)),
      kernels_(kernels),
      pool_(pool),
      cache_shape_(weights_.borrowed.value_or(CacheShape{{}, cache_type})),
      recurrence_(kernels, pool, weights_.epsilon) {
  weights_.check();
  for (Layer& layer : weights_.layers) {
    layer.attention_norm = padded_gains(layer.attention_norm), layer.mlp_norm = padded_gains(layer.mlp_norm);
    if (layer.router) layer.router->pad(layer.down.inputs);
    if (layer.recurrent || layer.projects != Projects::queries) last_to_store_ = cache_layers_.size();
    if (layer.recurrent) {
      cache_layers_.push_back(cache_shape_.recurrent.layers);
      cache_shape_.recurrent = layer.recurrent->shape.state(cache_layers_.back() + 1);
      continue;
    }
    const AttentionShape& shape = weights_.shapes[layer.sliding];
    PageShape& pages = cache_shape_.pages[layer.sliding];
    pages = {pages.layers + (layer.projects != Projects::queries), shape.kv_heads, shape.head_dim,
             weights_.keeps_pages ? 0 : shape.window};
    require(pages.layers > 0, "a layer shares the keys and values of an earlier one of its kind, and there is none");
    cache_layers_.push_back(pages.layers - 1);
    if (!attention_[layer.sliding]) attention_[layer.sliding].emplace(weights_, layer.sliding, kernels, pool);
  }
}

void DecoderStack::check(const std::vector<TreeInput>& trees, int vocab_size) const {
  if (weights_.embeddings) vocab_size = std::min(vocab_size, weights_.embeddings->table.outputs);
  size_t rows = 0;
  for (const TreeInput& tree : trees) {
    require(tree.cache && tree.cache->shape() == cache_shape_, "a cache belongs to another model");
    require(std::ranges::count(trees, tree.cache, &TreeInput::cache) == 1, "a cache appears twice in one pass");
    require_tree(tree.parents, tree.tokens.size());
    require_tokens(tree.tokens, vocab_size);
    require(tree.computed >= 0 && tree.rows() > 0 && tree.cache->holds(std::span(tree.parents).first(tree.computed)),
            "a tree that is extended must start as the cache's last one, and have new nodes");
    require(!weights_.borrowed || tree.cache->length() > 0, "a borrowed cache is empty");
    require(tree.n_logits >= 0 && tree.n_logits <= tree.rows(), "more nodes are to be scored than the tree has");
    rows += tree.tokens.size();
  }
  require(rows > 0 && rows <= kMaxRows, "a pass takes from 1 to 1024 nodes");
}

void DecoderStack::begin(const std::vector<TreeInput>& trees, int vocab_size) {
  check(trees, vocab_size);
  pass_.lay_out(trees, weights_.max_context, weights_.borrowed.has_value());
  hidden.reserve(rows(), width()), outputs.reserve(n_outputs(), width()), branch_.reserve(rows(), width());
  if (takes_joined()) joined.reserve(rows(), 2 * width());
  recurrence_.clear();
  for (const TreeInput& tree : trees) {
    if (weights_.borrowed) break;
    tree.cache->reserve(tree.tokens.size(), tree.computed);
    if (cache_shape_.recurrent.layers) recurrence_.add(tree.cache->recurrent, tree.parents, tree.computed);
  }
  plan_attention();
}

void DecoderStack::plan_attention() {
  for (std::optional<SelfAttention>& attention : attention_)
    if (attention) attention->plan(pass_);
}

void DecoderStack::run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll) {
  if (weights_.embeddings) embed_for_layers(trees);
  for (int index = 0; index < std::ssize(weights_.layers) && rows() > 0; ++index) {
    Rows& mixed = mix(index);
    if (index == last_to_store_ && finish == Finish::output_nodes && n_outputs() < rows())
      narrow(trees, mixed, weights_.layers[index].out.inputs);
    finish_layer(index, mixed);
    poll();
  }
  gather_outputs(hidden, outputs, width());
  if (weights_.borrowed) return;
  for (const TreeInput& tree : trees) tree.cache->set_tree(tree.parents);
}

void DecoderStack::add_context(const std::vector<TreeInput>& chains, std::span<const float> norm) {
  require(std::ssize(norm) == width() && !weights_.borrowed && !cache_shape_.recurrent.layers && !takes_joined(),
          "these layers take no context, or its norm does not fit");
  std::vector<float> gains = padded_gains(norm);
  std::vector<int> indexes;
  for (int index = 0; const Layer& layer : weights_.layers) {
    qkv_.reserve(rows(), weights_.projected_width(layer, Projects::values) + kPanel);
    int queries = weights_.projected_width(layer, Projects::queries);
    for (int column = 0; const Matrix& piece : layer.qkv) {
      int panels = ceil_div(piece.outputs, kPanel), first = std::clamp((queries - column) / kPanel, 0, panels);
      indexes.resize(panels - first);
      std::iota(indexes.begin(), indexes.end(), first);
      if (first < panels)
        linear.chosen(hidden, rows(), gains.data(), piece, indexes, {qkv_[0] + column + first * kPanel, qkv_.stride()});
      column += piece.outputs;
    }
    attention_[layer.sliding]->store(pass_, layer, cache_layers_[index++], qkv_);
  }
  for (const TreeInput& chain : chains) {
    indexes.resize(chain.tokens.size());
    std::iota(indexes.begin(), indexes.end(), 0);
    chain.cache->set_tree(chain.parents);
    chain.cache->commit(indexes, pool_);
  }
}

void DecoderStack::commit(KvCache& cache, const std::vector<int>& path) {
  require(cache.shape() == cache_shape_, "a cache belongs to another model");
  cache.check_path(path);
  std::vector<const RecurrentMixer*> mixers;
  for (const Layer& layer : weights_.layers)
    if (layer.recurrent) mixers.push_back(&*layer.recurrent);
  if (!mixers.empty() && !path.empty()) recurrence_.commit(mixers, cache.recurrent, path);
  cache.commit(path, pool_);
}

// Each layer's embedding is the sum of two of like size: the token's own, and a projection of its main one.
void DecoderStack::embed_for_layers(const std::vector<TreeInput>& trees) {
  auto& [table, projection, norm] = *weights_.embeddings;
  std::vector<int> tokens = new_tokens(trees);
  embeddings_.reserve(rows(), table.inputs), table_row_.reserve(pool_.size(), table.inputs);
  linear(hidden, rows(), nullptr, projection, Epilogue::store, embeddings_, 1 / std::sqrt(float(width())));
  int size = norm.size();
  float own_scale = std::sqrt(float(size)), sum_scale = std::sqrt(0.5f);
  pool_.run(rows(), [&](int row, int thread) {
    kernels_.unpack_row(table, tokens[row], table_row_[thread]);
    for (int first = 0; first < table.inputs; first += size) {
      float *values = embeddings_[row] + first, *own = table_row_[thread] + first;
      float factor = kernels_.inverse_rms(values, size, weights_.epsilon);
      for (int i = 0; i < size; ++i)
        values[i] = (values[i] * factor * weights_.embeddings->norm[i] + own[i] * own_scale) * sum_scale;
    }
  });
}

// The part of a layer in which tokens meet, up to its output projection.
Rows& DecoderStack::mix(int index) {
  const Layer& layer = weights_.layers[index];
  // The last piece may start within a panel.
  qkv_.reserve(rows(), weights_.projected_width(layer, Projects::values) + kPanel);
  const auto& convolution = layer.mixer_convolution;
  bool norms = !layer.attention_norm.empty() && !convolution;
  Rows& in = convolution ? convolver_.before(linear, *convolution, pass_, hidden, layer.attention_norm)
             : norms     ? hidden
                         : joined;
  for (float* column = qkv_[0]; const Matrix& piece : layer.qkv) {  // each overwrites the padding of the last
    linear(in, rows(), norms ? layer.attention_norm.data() : nullptr, piece, Epilogue::store, {column, qkv_.stride()});
    column += piece.outputs;
  }
  if (layer.recurrent) {
    recurrence_.run(*layer.recurrent, cache_layers_[index], qkv_);
    return recurrence_.mixed;
  }
  attention_[layer.sliding]->run(pass_, layer, cache_layers_[index], qkv_);
  return attention_[layer.sliding]->attended;
}

void DecoderStack::narrow(const std::vector<TreeInput>& trees, Rows& mixed, int mixed_width) {
  gather_outputs(hidden, hidden, width()), gather_outputs(mixed, mixed, mixed_width);
  if (weights_.embeddings) gather_outputs(embeddings_, embeddings_, weights_.embeddings->table.inputs);
  pass_.narrow(trees);
  plan_attention();
}

void DecoderStack::finish_layer(int index, Rows& mixed) {
  const Layer& layer = weights_.layers[index];
  add_product(mixed, layer.out, layer.out_norm, layer.mixer_convolution);
  for (int row = 0; row < rows() && !layer.out_bias.empty(); ++row)
    for (int i = 0; i < width(); ++i) hidden[row][i] += layer.out_bias[i] * weights_.residual_scale;
  feed_forward(layer);
  if (layer.intake) take_embedding(index);
  for (int row = 0; row < rows() && layer.scale != 1; ++row)
    for (float& value : std::span(hidden[row], width())) value *= layer.scale;
}

void DecoderStack::feed_forward(const Layer& layer) {
  if (!layer.router) {
    gated_.reserve(rows(), layer.down.inputs);
    const auto& convolution = layer.mlp_convolution;
    Rows& in = convolution ? convolver_.before(linear, *convolution, pass_, hidden, layer.mlp_norm) : hidden;
    linear.gated(in, rows(), convolution ? nullptr : layer.mlp_norm.data(), layer.gate_up, gated_);
    // Layers differ in width, so another one's values may lie in the padding.
    for (int row = 0; row < rows(); ++row)
      std::fill(gated_[row] + layer.down.inputs, gated_[row] + round_up(layer.down.inputs, kBlock), 0);
    return add_product(gated_, layer.down, layer.down_norm, convolution);
  }
  bool normed = !layer.down_norm.empty();
  for (int row = 0; row < rows() && normed; ++row) std::fill_n(branch_[row], width(), 0);
  experts_.add(linear, *layer.router, layer.mlp_norm.data(), layer.gate_up, layer.down,
               normed ? 1 : weights_.residual_scale, hidden, rows(), normed ? branch_ : hidden);
  if (normed) add_branch(layer.down_norm);
}

void DecoderStack::take_embedding(int index) {
  const EmbeddingIntake& intake = *weights_.layers[index].intake;
  int size = intake.gate.outputs;
  embedding_gates_.reserve(rows(), size), gated_embedding_.reserve(rows(), size);
  linear(hidden, rows(), nullptr, intake.gate, Epilogue::store, embedding_gates_);
  pool_.run(rows(), [&](int row, int) {
    std::copy_n(embeddings_[row] + index * size, size, gated_embedding_[row]);
    kernels_.gate(gated_embedding_[row], embedding_gates_[row], size, Gate::gelu_tanh);
  });
  add_product(gated_embedding_, intake.projection, intake.norm);
}

// To the residual stream, after the convolution and the norm where there are any.
void DecoderStack::add_product(Rows& in, const Matrix& weights, const std::vector<float>& norm,
                               const std::optional<SlotConvolution>& convolution) {
  if (norm.empty() && !convolution)
    return linear(in, rows(), nullptr, weights, Epilogue::add, hidden, weights_.residual_scale);
  linear(in, rows(), nullptr, weights, Epilogue::store, branch_);
  if (convolution) convolver_.after(*convolution, pass_, branch_);
  add_branch(norm);
}

void DecoderStack::add_branch(const std::vector<float>& norm) {
  pool_.run(rows(), [&](int row, int) {
    float *branch = branch_[row], *sum = hidden[row];
    if (norm.empty()) {
      for (int i = 0; i < width(); ++i) sum[i] += branch[i] * weights_.residual_scale;
      return;
    }
    float factor = weights_.residual_scale * kernels_.inverse_rms(branch, width(), weights_.epsilon);
    for (size_t i = 0; i < norm.size(); ++i) sum[i] += branch[i] * factor * norm[i];
  });
}

void DecoderStack::gather_outputs(Rows& from, Rows& to, int width) {
  for (int index = 0; int row : pass_.output_rows)
    if (float* target = to[index++]; from[row] != target) std::copy_n(from[row], width, target);
}

}  // namespace forerun
