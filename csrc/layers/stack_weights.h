// The weights of a stack of decoder layers.
#pragma once

#include <optional>

#include "layers/experts.h"
#include "layers/recurrence.h"
#include "layers/slot_convolution.h"

namespace forerun {

// How far a layer's projection goes. With queries only, it reads the keys and values of the last layer of its kind
// that has some. With keys and no values, the keys serve as both.
enum class Projects { queries, keys, values };

// An embedding of the token for each layer, side by side in a row.
struct LayerEmbeddings {
  Matrix table, projection;
  std::vector<float> norm;  // of one layer's share of the projection
};

// How a layer adds its embedding to the residual stream.
struct EmbeddingIntake {
  Matrix gate, projection;
  std::vector<float> norm;
};

// A norm or a bias that is empty is one that the model does not have.
struct Layer {
  std::vector<float> attention_norm;
  std::vector<Matrix> qkv;  // stacked: one matrix, unless they differ in format
  std::vector<float> qkv_bias, query_norm, key_norm;
  bool sliding = false;
  Matrix out;
  std::vector<float> out_norm, mlp_norm;
  std::vector<Matrix> gate_up;  // as for Linear::gated
  Matrix down;
  std::vector<float> down_norm;
  Projects projects = Projects::values;
  bool rotates = true;  // or else it knows no positions
  std::vector<float> sinks = {}, out_bias = {};
  float scale = 1;                               // of the residual stream, in the end
  std::optional<Router> router = {};             // with one, gate_up and down hold the experts
  std::optional<RecurrentMixer> recurrent = {};  // in place of attention; qkv is then its projection
  std::optional<EmbeddingIntake> intake = {};
  std::optional<SlotConvolution> mixer_convolution = {}, mlp_convolution = {};
};

struct Rotary {
  std::vector<float> inv_freq;            // one for each pair of dimensions that RoPE rotates
  float scale = 1;                        // of the cosines and sines
  std::vector<float> long_inv_freq = {};  // LongRoPE's, for a cache that `is_long`
  float query_growth = 0;  // queries are scaled by 1 + this * log(1 + the whole periods before their position)
  int period = 1;
};

struct AttentionShape {
  int kv_heads, head_dim;
  int window;  // as in Attention
  Rotary rotary;
  bool bidirectional = false;  // the nodes of a tree all see each other
};

// The matrices' memory belongs to the caller.
struct StackWeights {
  int hidden, heads, max_context;
  float epsilon, attention_scale;
  Activation activation;
  AttentionShape shapes[2];  // [sliding]
  std::vector<Layer> layers;
  float residual_scale = 1;      // of what the attention and the MLP add
  bool gated_attention = false;  // the projection starts with a gate for each of attention's outputs
  bool value_norm = false;       // it has no gains
  std::optional<LayerEmbeddings> embeddings = {};
  bool keeps_pages = false;  // behind a window too, so that a cache can be forked at any length
  // The shape of another model's caches, if the layers have only queries and read that model's last layer of their
  // kind. Every node then stands just after the cached tokens, and sees no other node.
  std::optional<CacheShape> borrowed = {};

  int gate_width(const AttentionShape& shape) const { return gated_attention ? heads * shape.head_dim : 0; }
  int64_t projected_width(const Layer& layer, Projects projects) const;
  // Throws unless every size agrees with the others.
  void check() const;
};

}  // namespace forerun
