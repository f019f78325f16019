#include "models/heads.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checks.h"

namespace forerun {
namespace {

constexpr float kTinyNorm = 1e-12f;  // squared

void check(const std::optional<Merger>& merger, int width) {
  if (!merger) return;
  auto& key_value = merger->key_value;
  require(std::ssize(merger->norm) == width && merger->input.outputs == width &&
              merger->input.inputs == (key_value ? width : 2 * width) &&
              (!key_value || (key_value->inputs == width && key_value->outputs == 2 * width)),
          "an Attention Decoder's weights do not fit the model's shape");
}

// Eight sums, so that the compiler may use vectors.
float dot(const float* a, const float* b, int size) {
  float sums[8] = {};
  int i = 0;
  for (; i + 8 <= size; i += 8)
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  return std::inner_product(a + i, a + size, b + i, std::reduce(sums, sums + 8));
}

void scale(float* row, int size, float factor) {
  for (int i = 0; i < size; ++i) row[i] *= factor;
}

float silu(float value) { return value / (1 + std::exp(-value)); }

}  // namespace

Heads::Heads(DecoderStack block, HeadsWeights weights)
    : block_(std::move(block)), weights_(std::move(weights)), width_(block_.width()) {
  require(weights_.model_head.inputs == width_ && weights_.draft_head.inputs == width_ && weights_.groups > 0 &&
              width_ % weights_.groups == 0 && !weights_.heads.empty(),
          "the heads do not fit the model's shape");
  for (auto* merger : {&weights_.entry, &weights_.merger}) {
    check(*merger, width_);
    if (*merger) (*merger)->norm = padded_gains((*merger)->norm);
  }
  for (int level = 0; Head& head : weights_.heads) {
    bool has_token = weights_.merger && !(level++ == 0 && weights_.entry);
    require(std::ssize(head.norm) == width_ && head.linear.outputs == width_ &&
                (head.linear.inputs == width_ || (head.linear.inputs == 2 * width_ && has_token)),
            "a head's weights do not fit the model's shape");
    head.norm = padded_gains(head.norm);
  }
}

void Heads::start(const std::vector<TreeInput>& runs, std::span<const float> states, const DraftTokens& out) {
  level_rows_ = 0;
  block_.begin(runs, weights_.model_head.outputs);
  require(states.size() == size_t(block_.rows()) * width_, "each token needs one hidden state");
  require(out.rows == block_.n_outputs(), "each output state needs one row of draft tokens");
  for (int row = 0; row < block_.rows(); ++row) {
    float* state = block_.hidden[row];
    std::copy_n(&states[size_t(row) * width_], width_, state);
    scale(state, width_, block_.linear.kernels.inverse_rms(state, width_, kTinyNorm));
  }
  tokens_.clear();
  for (const TreeInput& run : runs)
    tokens_.insert(tokens_.end(), weights_.entry ? run.tokens.begin() : run.tokens.end() - run.n_logits,
                   run.tokens.end());
  embed(tokens_);
  if (weights_.entry) merge(*weights_.entry, block_.hidden, block_.rows());
  block_.run(runs, DecoderStack::Finish::output_nodes, [] {});
  for (const TreeInput& run : runs) {
    std::vector<int> path(run.tokens.size());
    std::iota(path.begin(), path.end(), 0);
    run.cache->commit(path, block_.linear.pool);
  }

  states_.reserve(out.rows, width_);
  for (int row = 0; row < out.rows; ++row) std::copy_n(block_.outputs[row], width_, states_[row]);
  if (weights_.merger && !weights_.entry) merge(*weights_.merger, states_, out.rows);
  level_ = 0;
  run_head(out);
}

void Heads::descend(std::span<const int> parents, std::span<const int> tokens, const DraftTokens& out) {
  require(level_ + 1 < std::ssize(weights_.heads), "there is no further head");
  require(parents.size() == tokens.size() && out.rows == std::ssize(tokens), "each token needs a parent and a row");
  require_tokens(tokens, weights_.model_head.outputs);
  for (int parent : parents) require(parent >= 0 && parent < level_rows_, "a parent is not a row of the last level");
  std::swap(states_, parents_);
  states_.reserve(out.rows, width_);
  for (int row = 0; row < out.rows; ++row) std::copy_n(parents_[parents[row]], width_, states_[row]);
  embed(tokens);
  if (weights_.merger) merge(*weights_.merger, states_, out.rows);
  ++level_;
  run_head(out);
}

void Heads::embed(std::span<const int> tokens) {
  if (!weights_.entry && !weights_.merger) return;
  const Kernels& kernels = block_.linear.kernels;
  embedded_.reserve(tokens.size(), width_);
  block_.linear.pool.run(tokens.size(), [&](int row, int) {
    kernels.unpack_row(weights_.model_head, tokens[row], embedded_[row]);
    scale(embedded_[row], width_, kernels.inverse_rms(embedded_[row], width_, kTinyNorm));
  });
}

void Heads::pair_up(Rows& states, int count, const float* gain) {
  Linear& linear = block_.linear;
  paired_.reserve(count, 2 * width_);
  for (int row = 0; row < count; ++row) {
    float factor = gain ? linear.kernels.inverse_rms(states[row], width_, linear.epsilon) : 1;
    for (int i = 0; i < width_; ++i) paired_[row][i] = states[row][i] * (gain ? gain[i] * factor : 1);
    std::copy_n(embedded_[row], width_, paired_[row] + width_);
  }
}

void Heads::merge(const Merger& merger, Rows& states, int count) {
  Linear& linear = block_.linear;
  queries_.reserve(count, width_);
  if (!merger.key_value) {
    pair_up(states, count, merger.norm.data());
    linear(paired_, count, nullptr, merger.input, Epilogue::store, queries_);
    for (int row = 0; row < count; ++row)
      for (int i = 0; i < width_; ++i) states[row][i] += silu(queries_[row][i]);
    return;
  }
  keys_values_.reserve(count, 2 * width_);
  linear(states, count, merger.norm.data(), merger.input, Epilogue::store, queries_);
  linear(embedded_, count, nullptr, *merger.key_value, Epilogue::store, keys_values_);
  int size = width_ / weights_.groups;
  for (int row = 0; row < count; ++row)
    for (int first = 0; first < width_; first += size) {
      const float *query = queries_[row] + first, *key = keys_values_[row] + first, *value = key + width_;
      float cosine = dot(query, key, size) / std::sqrt(dot(query, query, size) * dot(key, key, size) + kTinyNorm);
      for (int i = 0; i < size; ++i) states[row][first + i] += cosine * value[i];
    }
}

void Heads::run_head(const DraftTokens& out) {
  Linear& linear = block_.linear;
  const Head& head = weights_.heads[level_];
  bool paired = head.linear.inputs > width_;
  if (paired) pair_up(states_, out.rows, nullptr);
  outputs_.reserve(out.rows, width_);
  linear(paired ? paired_ : states_, out.rows, nullptr, head.linear, Epilogue::store, outputs_);
  if (weights_.residual)
    for (int row = 0; row < out.rows; ++row)
      for (int i = 0; i < width_; ++i) outputs_[row][i] = states_[row][i] + silu(outputs_[row][i]);
  int vocab_size = weights_.draft_head.outputs;
  logits_.reserve(out.rows, vocab_size);
  linear(outputs_, out.rows, head.norm.data(), weights_.draft_head, Epilogue::store, logits_);
  linear.pool.run(out.rows, [&](int row, int) {
    linear.kernels.top_k(logits_[row], vocab_size, out.k, out.tokens + row * out.k, out.probabilities + row * out.k);
  });
  level_rows_ = out.rows;
}

}  // namespace forerun
