// The weights of a layer that mixes tokens through a state of fixed size, in place of attention.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "memory/recurrent_state.h"

namespace forerun {

constexpr int kMaxTaps = 16;

// Each kind's projection gives a row of these parts. A sequence keeps the last few inputs, for its convolution.
enum class RecurrentKind {
  delta_net,    // gates | input: betas, time steps, queries, keys, values. Yang et al., arXiv 2412.06464
  mamba,        // gates | input: values, keys, queries, time steps. Mamba-2: Dao and Gu, arXiv 2405.21060
  convolution,  // a factor of the input | gates | its other factor. It has one head, and no keys
};

struct RecurrentShape {
  RecurrentKind kind;
  int key_heads, value_heads, key_dim, value_dim, taps;
  bool tiled = false;  // the value heads take the key heads in turn, and not each for a group of neighbours

  // Where the convolved channels and the time steps start in an input, and where each part starts in the channels.
  struct Columns {
    int channels, steps, queries, keys, values;
  };

  int keys() const { return key_heads * key_dim; }
  int values() const { return value_heads * value_dim; }
  int channels() const { return 2 * keys() + values(); }
  int input_width() const;
  int projected_width() const { return (kind == RecurrentKind::convolution ? 2 : 1) * values() + input_width(); }
  Columns columns() const;
  StateShape state(int layers) const { return {layers, size_t(values()) * key_dim, taps - 1, input_width()}; }

  bool operator==(const RecurrentShape&) const = default;
};

// What is empty, the kind does not have.
struct RecurrentMixer {
  RecurrentShape shape;
  std::vector<float> convolution;                 // [tap][channel]; the last tap is for the token itself
  std::vector<float> rates = {}, step_bias = {};  // [value head]; the state decays by exp(rate * softplus(step + bias))
  std::vector<float> norm = {};                   // of one head's output or, in Mamba, of all
  std::vector<float> convolution_bias = {};
  std::vector<float> skips = {};  // [value head]: so much of its value is added to its output

  bool fits() const;
};

}  // namespace forerun
