// A draft head: from a hidden state and the token after it, what the LM head turns into the next token's logits.
// forerun/heads/spec.py explains its parts and names their weights; heads/module.py is the same arithmetic in PyTorch.
#pragma once

#include <map>
#include <string>

#include "layers/decoder_stack.h"

namespace forerun {

// As forerun.heads.spec.Intake.
enum class Intake { none, add, attention, mlp, join, beside };

struct HeadSpec {
  int state_width, token_width;
  int state_part;  // so many channels at a time are brought to unit RMS; 0 for none
  float input_epsilon;
  Intake entry, decoder;
  int groups;  // an Attention Decoder's heads
  int mlps;    // layers without attention
  int levels;  // with weights of their own; 0 if every level runs the layers again
  bool residual_levels, normed_residual, carries_output;
};

// The matrices' memory belongs to the caller.
struct HeadWeights {
  std::map<std::string, Matrix> matrices;
  std::map<std::string, std::vector<float>> vectors;
};

// Not thread-safe.
class Head {
 public:
  Head(DecoderStack block, HeadSpec spec, HeadWeights weights);

  const CacheShape& cache_shape() const { return block_.cache_shape(); }
  void commit(KvCache& cache, const std::vector<int>& path) { block_.commit(cache, path); }

  // Each new node has a row in `states` and in `tokens`. At level 0 the state is the model's, and below it is what
  // the node's parent carried. `trees` are read only where attention runs, and then choose the nodes that get a row in
  // `carried` and `outputs`. Elsewhere all do.
  void forward(int level, const std::vector<TreeInput>& trees, std::span<const float> states,
               std::span<const float> tokens, std::span<float> carried, std::span<float> outputs);

 private:
  const Matrix& matrix(const std::string& name, int outputs, int inputs) const;
  const float* vector(const std::string& name, int size) const;
  // Brings each `part` of a row to unit RMS, and applies the mean and the scale of that name, where there are any.
  void standardise(std::span<const float> in, int width, int part, const std::string& name, Rows& out);
  void normalise(const float* in, const float* gains, float* out);
  void take_token(Intake intake, const std::string& name);
  void attention_decoder(const std::string& name);
  // Puts each node's state, normed if there are gains, and its token side by side in block_.joined.
  void pair_up(const float* gains, bool token_first);
  void run_layers(const std::vector<TreeInput>& trees);
  Rows& run_level(int level);

  DecoderStack block_;
  HeadSpec spec_;
  HeadWeights weights_;
  int width_, rows_ = 0;
  Rows states_, tokens_, mapped_, keys_values_, gated_;
};

}  // namespace forerun
