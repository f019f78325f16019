// The weights of a stack of decoder layers.
#pragma once

#include <optional>

#include "layers/delta_net.h"
#include "layers/experts.h"

namespace forerun {

// A norm or a bias that is empty is one that the model does not have.
struct Layer {
  std::vector<float> attention_norm;
  std::vector<Matrix> qkv;  // stacked: one matrix, unless they differ in format
  std::vector<float> qkv_bias, query_norm, key_norm;
  int window = 0;  // as in Attention
  Matrix out;
  std::vector<float> out_norm, mlp_norm;
  std::vector<Matrix> gate_up;  // as for Linear::gated
  Matrix down;
  std::vector<float> down_norm;
  std::optional<Router> router = {};   // with one, gate_up and down hold the experts
  std::optional<DeltaNet> delta = {};  // in place of attention; qkv is then its projection
};

struct Rotary {
  std::vector<float> inv_freq;  // one for each pair of dimensions that RoPE rotates
  float scale = 1;              // of the cosines and sines

  bool operator==(const Rotary&) const = default;
};

// The matrices' memory belongs to the caller.
struct StackWeights {
  int hidden, heads, kv_heads, head_dim, max_context;
  float epsilon, attention_scale;
  Activation activation;
  Rotary rotary, window_rotary;  // of the layers without a window, and with one
  std::vector<Layer> layers;
  float residual_scale = 1;      // of what the attention and the MLP add
  bool gated_attention = false;  // the projection starts with a gate for each of attention's outputs

  int gate_width() const { return gated_attention ? heads * head_dim : 0; }
  int64_t projected_width(const Layer& layer) const;
  // Throws unless every size agrees with the others.
  void check() const;
};

}  // namespace forerun
