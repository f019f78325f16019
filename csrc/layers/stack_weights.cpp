#include "layers/stack_weights.h"

#include <algorithm>

#include "checks.h"

namespace forerun {
namespace {

bool absent_or(const std::vector<float>& values, int64_t size) { return values.empty() || std::ssize(values) == size; }

bool mixer_fits(const Layer& layer, const StackWeights& weights) {
  if (layer.delta && !layer.delta->fits()) return false;
  int hidden = weights.hidden;
  int64_t wanted = weights.projected_width(layer), projected = 0;
  for (const Matrix& piece : layer.qkv) projected += piece.inputs == hidden ? piece.outputs : wanted + 1;
  int64_t mixed = layer.delta ? layer.delta->shape.values() : int64_t{weights.heads} * weights.head_dim;
  return std::ssize(layer.attention_norm) == hidden && layer.window >= 0 && projected == wanted &&
         absent_or(layer.qkv_bias, projected - weights.gate_width()) && absent_or(layer.query_norm, weights.head_dim) &&
         absent_or(layer.key_norm, weights.head_dim) && layer.out.inputs == mixed && layer.out.outputs == hidden &&
         absent_or(layer.out_norm, hidden);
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

bool router_fits(const Router& router, int hidden) {
  const std::optional<SharedExpert>& shared = router.shared;
  return std::ssize(router.norm) == hidden && router.matrix.inputs == hidden && router.used > 0 &&
         router.used <= std::min(kMaxTopK, router.matrix.outputs) &&
         (!shared || (shared->logit.inputs == hidden && shared->logit.outputs == 1 &&
                      mlp_fits(shared->norm, shared->gate_up, shared->down, hidden)));
}

bool feed_forward_fits(const Layer& layer, int hidden) {
  if (!layer.router)
    return mlp_fits(layer.mlp_norm, layer.gate_up, layer.down, hidden) && absent_or(layer.down_norm, hidden);
  return router_fits(*layer.router, hidden) && layer.down_norm.empty() &&
         mlp_fits(layer.mlp_norm, layer.gate_up, layer.down, hidden, layer.router->matrix.outputs);
}

// The scratch rows are padded for one width, so parts of one kind must agree.
bool agree(const Layer& one, const Layer& other) {
  if (one.delta && other.delta && one.delta->shape != other.delta->shape) return false;
  if (one.router.has_value() != other.router.has_value()) return true;
  auto shared_width = [](const Layer& layer) {
    return layer.router && layer.router->shared ? layer.router->shared->down.inputs : 0;
  };
  return one.down.inputs == other.down.inputs && shared_width(one) == shared_width(other);
}

}  // namespace

int64_t StackWeights::projected_width(const Layer& layer) const {
  if (layer.delta) return layer.delta->shape.values() + layer.delta->shape.input_width();
  return gate_width() + (heads + 2LL * kv_heads) * head_dim;
}

void StackWeights::check() const {
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "the attention heads do not divide among the key heads");
  require(hidden > 0 && head_dim > 0 && max_context > 0, "the model has no width or no context");
  for (const Rotary* each : {&rotary, &window_rotary})
    require(2 * std::ssize(each->inv_freq) <= head_dim, "the rotary embedding is wider than a head");
  for (const Layer& layer : layers)
    require(mixer_fits(layer, *this) && feed_forward_fits(layer, hidden) &&
                std::ranges::all_of(layers, [&](const Layer& other) { return agree(layer, other); }),
            "a layer's weights do not fit the model's shape");
}

}  // namespace forerun
