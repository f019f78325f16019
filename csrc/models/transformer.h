// The forward pass of a language model over a batch of token trees.
#pragma once

#include "layers/decoder_stack.h"

namespace forerun {

// Not thread-safe. The matrices' memory belongs to the caller.
class Transformer {
 public:
  Transformer(DecoderStack body, const Matrix& embedding, float embedding_scale, std::span<const float> final_norm,
              const Matrix& head, float logit_cap = 0);

  const CacheShape& cache_shape() const { return body_.cache_shape(); }
  // A draft model's head may hold only some of the tokens.
  int logits_stride() const { return round_up(head_.outputs, kPanel); }

  // Which nodes get `states`. With all_taps, the last layer's output may be left as zeros, which spares most of that
  // layer.
  enum class Kept { output_nodes, all_taps, all_nodes };

  // Writes a row of logits_stride() floats for each output node. `poll` is as for DecoderStack::run.
  // `taps` are the layers whose input is kept for `states`.
  void forward(const std::vector<TreeInput>& trees, std::span<float> logits, const std::function<void()>& poll,
               Kept kept = Kept::all_nodes, const std::vector<int>& taps = {});
  void commit(KvCache& cache, const std::vector<int>& path) { body_.commit(cache, path); }
  // For every node that the last pass kept: the input of each tapped layer, and then the last layer's output.
  void states(std::span<float> out);

 private:
  const float* state(int index) {
    return body_.hidden[kept_ == Kept::output_nodes ? body_.output_rows()[index] : index];
  }

  DecoderStack body_;
  Matrix embedding_, head_;
  float embedding_scale_, logit_cap_;
  std::vector<float> final_norm_;
  Rows tapped_;
  size_t tapped_width_ = 0;
  Kept kept_ = Kept::all_nodes;
  int n_states_ = 0;
};

}  // namespace forerun
