#include "models/head.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>

#include "checks.h"

namespace forerun {
namespace {

constexpr float kTinyNorm = 1e-12f;  // squared

// Eight sums, so that the compiler may use vectors.
float dot(const float* a, const float* b, int size) {
  float sums[8] = {};
  int i = 0;
  for (; i + 8 <= size; i += 8)
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  return std::inner_product(a + i, a + size, b + i, std::reduce(sums, sums + 8));
}

float silu(float value) { return value / (1 + std::exp(-value)); }

}  // namespace

Head::Head(DecoderStack block, HeadSpec spec, HeadWeights weights)
    : block_(std::move(block)), spec_(spec), weights_(std::move(weights)), width_(block_.width()) {
  require(
      spec.state_width > 0 && spec.token_width > 0 && spec.state_part >= 0 &&
          spec.state_width % std::max(spec.state_part, 1) == 0 && spec.groups > 0 && width_ % spec.groups == 0 &&
          (spec.state_width == width_ || weights_.matrices.contains("fuse.weight")) &&
          (spec.token_width == width_ || (spec.entry == Intake::add && spec.decoder == Intake::none && !spec.levels)) &&
          (spec.entry == Intake::beside) == block_.takes_joined(),
      "the head's parts do not fit each other");
  for (auto& [name, values] : weights_.vectors) values = padded_gains(values);
}

const Matrix& Head::matrix(const std::string& name, int outputs, int inputs) const {
  auto found = weights_.matrices.find(name + ".weight");
  require(found != weights_.matrices.end() && found->second.outputs == outputs && found->second.inputs == inputs,
          "one of the head's matrices is missing, or has the wrong shape");
  return found->second;
}

const float* Head::vector(const std::string& name, int size) const {
  auto found = weights_.vectors.find(name);
  require(found != weights_.vectors.end() && std::ssize(found->second) == round_up(size, kBlock),
          "one of the head's vectors is missing, or has the wrong size");
  return found->second.data();
}

void Head::forward(int level, const std::vector<TreeInput>& trees, std::span<const float> states,
                   std::span<const float> tokens, std::span<float> carried, std::span<float> outputs) {
  require(level >= 0 && (!spec_.levels || level < spec_.levels), "there is no further head");
  bool runs_layers = !level || !spec_.levels, attends = runs_layers && block_.layers();
  rows_ = tokens.size() / spec_.token_width;
  if (attends) block_.begin(trees, INT_MAX);
  require(rows_ > 0 && rows_ <= kMaxRows && (!attends || rows_ == block_.rows()), "each new node needs one token");
  require(carried.size() == size_t(attends ? block_.n_outputs() : rows_) * width_ && outputs.size() == carried.size(),
          "the buffers do not fit the output nodes");

  Rows& hidden = block_.hidden;
  standardise(tokens, spec_.token_width, spec_.token_width, "tokens", tokens_);
  if (level) {
    standardise(states, width_, 0, "", hidden);
  } else if (weights_.matrices.contains("fuse.weight")) {
    standardise(states, spec_.state_width, spec_.state_part, "states", states_);
    hidden.reserve(rows_, width_);
    block_.linear(states_, rows_, nullptr, matrix("fuse", width_, spec_.state_width), Epilogue::store, hidden);
  } else {
    standardise(states, width_, spec_.state_part, "states", hidden);
  }
  if (runs_layers) take_token(spec_.entry, "entry"), run_layers(trees);
  if (!rows_) return;
  if (level || spec_.entry == Intake::none) take_token(spec_.decoder, "decoder");

  Rows& last = spec_.levels ? run_level(level) : hidden;
  auto* gains = vector(spec_.levels ? "heads." + std::to_string(level) + ".norm.weight" : "out_norm.weight", width_);
  for (int row = 0; row < rows_; ++row) {
    float* output = &outputs[size_t(row) * width_];
    normalise(last[row], gains, output);
    std::copy_n(spec_.carries_output ? output : hidden[row], width_, &carried[size_t(row) * width_]);
  }
}

void Head::standardise(std::span<const float> in, int width, int part, const std::string& name, Rows& out) {
  require(in.size() == size_t(rows_) * width, "each new node needs one state and one token");
  auto optional = [&](const std::string& key) { return weights_.vectors.contains(key) ? vector(key, width) : nullptr; };
  const float *mean = optional(name + ".mean"), *scale = optional(name + ".scale");
  out.reserve(rows_, width);
  for (int row = 0; row < rows_; ++row) {
    float* values = out[row];
    std::copy_n(&in[size_t(row) * width], width, values);
    for (int first = 0; part && first < width; first += part) {
      float factor = block_.linear.kernels.inverse_rms(values + first, part, spec_.input_epsilon);
      for (float& value : std::span(values + first, part)) value *= factor;
    }
    for (int i = 0; mean && i < width; ++i) values[i] -= mean[i];
    for (int i = 0; scale && i < width; ++i) values[i] *= scale[i];
  }
}

void Head::normalise(const float* in, const float* gains, float* out) {
  float factor = block_.linear.kernels.inverse_rms(in, width_, block_.linear.epsilon);
  for (int i = 0; i < width_; ++i) out[i] = in[i] * factor * gains[i];
}

void Head::pair_up(const float* gains, bool token_first) {
  block_.joined.reserve(rows_, 2 * width_);
  for (int row = 0; row < rows_; ++row) {
    float* state = block_.joined[row] + token_first * width_;
    gains ? normalise(block_.hidden[row], gains, state) : void(std::copy_n(block_.hidden[row], width_, state));
    std::copy_n(tokens_[row], width_, block_.joined[row] + !token_first * width_);
  }
}

void Head::take_token(Intake intake, const std::string& name) {
  Linear& linear = block_.linear;
  Rows& hidden = block_.hidden;
  if (intake == Intake::none) return;
  if (intake == Intake::attention) return attention_decoder(name);
  if (intake == Intake::add)
    return linear(tokens_, rows_, nullptr, matrix(name + ".mix", width_, spec_.token_width), Epilogue::add, hidden);
  pair_up(vector(name + ".norm.weight", width_), intake != Intake::mlp);
  if (intake == Intake::beside) {
    for (int row = 0; spec_.normed_residual && row < rows_; ++row)
      std::copy_n(block_.joined[row] + width_, width_, hidden[row]);
    return;
  }
  mapped_.reserve(rows_, width_);
  linear(block_.joined, rows_, nullptr, matrix(name + ".mix", width_, 2 * width_), Epilogue::store,
         intake == Intake::join ? hidden : mapped_);
  for (int row = 0; intake == Intake::mlp && row < rows_; ++row)
    for (int i = 0; i < width_; ++i) hidden[row][i] += silu(mapped_[row][i]);
}

void Head::attention_decoder(const std::string& name) {
  Linear& linear = block_.linear;
  mapped_.reserve(rows_, width_), keys_values_.reserve(rows_, 2 * width_);
  linear(block_.hidden, rows_, vector(name + ".norm.weight", width_), matrix(name + ".query", width_, width_),
         Epilogue::store, mapped_);
  linear(tokens_, rows_, nullptr, matrix(name + ".key_value", 2 * width_, width_), Epilogue::store, keys_values_);
  int size = width_ / spec_.groups;
  for (int row = 0; row < rows_; ++row)
    for (int first = 0; first < width_; first += size) {
      const float *query = mapped_[row] + first, *key = keys_values_[row] + first, *value = key + width_;
      float cosine = dot(query, key, size) / std::sqrt(dot(query, query, size) * dot(key, key, size) + kTinyNorm);
      for (int i = 0; i < size; ++i) block_.hidden[row][first + i] += cosine * value[i];
    }
}

// Afterwards only the output nodes have rows.
void Head::run_layers(const std::vector<TreeInput>& trees) {
  Rows& hidden = block_.hidden;
  if (block_.layers()) {
    rows_ = 0;
    for (int row : block_.output_rows())
      if (float* kept = tokens_[rows_++]; kept != tokens_[row]) std::copy_n(tokens_[row], spec_.token_width, kept);
    block_.run(trees, DecoderStack::Finish::output_nodes, [] {});
    for (int row = 0; row < rows_; ++row) std::copy_n(block_.outputs[row], width_, hidden[row]);
  }
  for (int layer = 0; layer < spec_.mlps; ++layer) {
    std::string within = "block." + std::to_string(layer) + ".", mlp = within + "mlp.";
    int inner = weights_.matrices.at("block.0.mlp.down_proj.weight").inputs;
    Matrix gate_up[] = {matrix(mlp + "gate_proj", inner, width_), matrix(mlp + "up_proj", inner, width_)};
    gated_.reserve(rows_, inner);
    block_.linear.gated(hidden, rows_, vector(within + "post_attention_layernorm.weight", width_), gate_up, gated_);
    block_.linear(gated_, rows_, nullptr, matrix(mlp + "down_proj", width_, inner), Epilogue::add, hidden);
  }
}

Rows& Head::run_level(int level) {
  std::string name = "heads." + std::to_string(level) + ".linear";
  bool paired = level && !spec_.residual_levels;
  if (paired) pair_up(nullptr, false);
  mapped_.reserve(rows_, width_);
  block_.linear(paired ? block_.joined : block_.hidden, rows_, nullptr, matrix(name, width_, (1 + paired) * width_),
                Epilogue::store, mapped_);
  for (int row = 0; spec_.residual_levels && row < rows_; ++row)
    for (int i = 0; i < width_; ++i) mapped_[row][i] = block_.hidden[row][i] + silu(mapped_[row][i]);
  return mapped_;
}

}  // namespace forerun
