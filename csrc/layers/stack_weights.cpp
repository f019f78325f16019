#include "layers/stack_weights.h"

#include <algorithm>

#include "checks.h"

namespace forerun {
namespace {

bool absent_or(const std::vector<float>& values, int64_t size) { return values.empty() || std::ssize(values) == size; }

bool mixer_fits(const Layer& layer, const StackWeights& weights) {
  if (layer.recurrent && !layer.recurrent->fits()) return false;
  const AttentionShape& shape = weights.shapes[layer.sliding];
  int hidden = weights.hidden;
  int64_t wanted = weights.projected_width(layer, layer.projects), projected = 0;
  bool joins = layer.attention_norm.empty() && &layer == weights.layers.data();
  for (const Matrix& piece : layer.qkv) projected += piece.inputs == (1 + joins) * hidden ? piece.outputs : wanted + 1;
  int64_t mixed = layer.recurrent ? layer.recurrent->shape.values() : int64_t{weights.heads} * shape.head_dim;
  return (joins || std::ssize(layer.attention_norm) == hidden) && projected == wanted &&
         (!layer.sliding || shape.window > 0) &&
         absent_or(layer.qkv_bias, weights.projected_width(layer, Projects::values) - weights.gate_width(shape)) &&
         absent_or(layer.query_norm, shape.head_dim) && absent_or(layer.key_norm, shape.head_dim) &&
         absent_or(layer.sinks, weights.heads) && layer.out.inputs == mixed && layer.out.outputs == hidden &&
         absent_or(layer.out_norm, hidden) && absent_or(layer.out_bias, layer.out_norm.empty() ? hidden : 0);
}

bool embedding_fits(const Layer& layer, const StackWeights& weights) {
  if (!layer.intake || !weights.embeddings) return !layer.intake && !weights.embeddings;
  auto& [table, projection, norm] = *weights.embeddings;
  int64_t size = norm.size(), hidden = weights.hidden;
  return table.inputs == size * std::ssize(weights.layers) && projection.outputs == table.inputs &&
         projection.inputs == hidden && layer.intake->gate.inputs == hidden && layer.intake->gate.outputs == size &&
         layer.intake->projection.inputs == size && layer.intake->projection.outputs == hidden &&
         std::ssize(layer.intake->norm) == hidden;
}

// Of one MLP, or of so many experts.
bool mlp_fits(const std::vector<float>& norm, const std::vector<Matrix>& gate_up, const Matrix& down, int hidden,
              int experts = 0) {
  auto height = [&](int rows) { return experts ? int64_t{experts} * round_up(rows, kPanel) : rows; };
  auto is_gate_up = [&](const Matrix& matrix) {
    return matrix.inputs == hidden &&
           matrix.outputs == height(gate_up.size() == 1 ? 2 * round_up(down.inputs, kPanel) : down.inputs);
  };
  return std::ssize(norm) == hidden && (gate_up.size() == 1 || gate_up.size() == 2) &&
         std::ranges::all_of(gate_up, is_gate_up) && down.outputs == height(hidden);
}

bool router_fits(const Router& router, int hidden, int width) {
  const std::optional<SharedExpert>& shared = router.shared;
  int64_t experts = router.matrix.outputs;
  return std::ssize(router.norm) == hidden && router.matrix.inputs == hidden && router.used > 0 &&
         router.used <= std::min<int>(kMaxTopK, experts) && absent_or(router.bias, experts) &&
         absent_or(router.scales, experts) && absent_or(router.gate_bias, experts * width) &&
         router.up_bias.size() == router.gate_bias.size() && absent_or(router.down_bias, experts * hidden) &&
         absent_or(router.out_norm, hidden) &&
         (!shared ||
          ((!shared->logit || (shared->logit->inputs == hidden && shared->logit->outputs == 1)) &&
           mlp_fits(shared->norm, shared->gate_up, shared->down, hidden) && absent_or(shared->out_norm, hidden)));
}

bool feed_forward_fits(const Layer& layer, int hidden) {
  const std::optional<Router>& router = layer.router;
  return absent_or(layer.down_norm, hidden) &&
         mlp_fits(layer.mlp_norm, layer.gate_up, layer.down, hidden, router ? router->matrix.outputs : 0) &&
         (!router ||
          (router_fits(*router, hidden, layer.down.inputs) && (router->out_norm.empty() || !layer.down_norm.empty())));
}

bool convolutions_fit(const Layer& layer, int hidden) {
  if (!layer.mixer_convolution && !layer.mlp_convolution) return true;
  return layer.mixer_convolution && layer.mixer_convolution->fits(hidden) && layer.mlp_convolution &&
         layer.mlp_convolution->fits(hidden) && !layer.router && layer.out_bias.empty() &&
         !layer.attention_norm.empty();
}

bool borrowed_fits(const Layer& layer, const StackWeights& weights) {
  if (!weights.borrowed) return true;
  const AttentionShape& own = weights.shapes[layer.sliding];
  const PageShape& pages = weights.borrowed->pages[layer.sliding];
  return layer.projects == Projects::queries && !layer.recurrent && pages.layers > 0 && pages.heads == own.kv_heads &&
         pages.head_dim == own.head_dim && pages.window == own.window;
}

// The scratch rows are padded for one width, so parts of one kind must agree.
bool agree(const Layer& one, const Layer& other) {
  if (one.recurrent && other.recurrent && one.recurrent->shape != other.recurrent->shape) return false;
  if (!one.router || !other.router) return true;
  auto shared_width = [](const Layer& layer) { return layer.router->shared ? layer.router->shared->down.inputs : 0; };
  return one.down.inputs == other.down.inputs && shared_width(one) == shared_width(other);
}

}  // namespace

int64_t StackWeights::projected_width(const Layer& layer, Projects projects) const {
  if (layer.recurrent) return layer.recurrent->shape.projected_width();
  const AttentionShape& shape = shapes[layer.sliding];
  return gate_width(shape) + (heads + static_cast<int64_t>(projects) * shape.kv_heads) * shape.head_dim;
}

void StackWeights::check() const {
  require(hidden > 0 && max_context > 0, "the model has no width or no context");
  require(shapes[0].window == 0, "only sliding layers have a window");
  for (const AttentionShape& shape : shapes) {
    require(shape.kv_heads > 0 && heads > 0 && heads % shape.kv_heads == 0,
            "the attention heads do not divide among the key heads");
    require(shape.head_dim > 0 && 2 * std::ssize(shape.rotary.inv_freq) <= shape.head_dim,
            "the rotary embedding is wider than a head");
    require(absent_or(shape.rotary.long_inv_freq, shape.rotary.inv_freq.size()) && shape.rotary.period > 0,
            "the rotary embedding's parts do not agree");
  }
  for (const Layer& layer : layers)
    require(mixer_fits(layer, *this) && feed_forward_fits(layer, hidden) && embedding_fits(layer, *this) &&
                convolutions_fit(layer, hidden) && borrowed_fits(layer, *this) &&
                std::ranges::all_of(layers, [&](const Layer& other) { return agree(layer, other); }),
            "a layer's weights do not fit the model's shape");
}

}  // namespace forerun
