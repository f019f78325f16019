// Attention over a pass's trees, for the layers of one kind: from their projections to what they mix.
#pragma once

#include "layers/pass_layout.h"
#include "layers/stack_weights.h"

namespace forerun {

class SelfAttention {
 public:
  SelfAttention(const StackWeights& weights, bool sliding, const Kernels& kernels, ThreadPool& pool);

  // Divides the work of a pass, once for all the layers.
  void plan(const PassLayout& pass);
  // Stores the layer's keys and values, if it has its own, and fills `attended`. It overwrites the projection.
  void run(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection);
  // Only stores the keys and values. The projection's queries are not read.
  void store(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection) {
    rope_and_store_kv(pass, layer, cache_layer, projection, false);
  }

  Rows attended;  // [row]

 private:
  struct RopeTask {
    int tree, head, first_node, end_node;
  };
  struct Task {
    int tree, head, first_query, query_count;
  };

  void plan_rope(int index, const PassLayout::Tree& tree);
  void plan_attention(int index, const PassLayout::Tree& tree, int threads, std::vector<Task>& tasks) const;
  void bias_and_norm(const Layer& layer, float* heads, int head, const std::vector<float>& norm) const;
  void rope_and_store_kv(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection, bool queries);
  void attend(const PassLayout& pass, const Layer& layer, int cache_layer, Rows& projection);

  const Kernels& kernels_;
  ThreadPool& pool_;
  AttentionShape shape_;
  bool sliding_, borrows_;
  int heads_, gate_width_;
  float epsilon_, scale_;
  std::vector<float> value_norm_;

  std::vector<RopeTask> rope_tasks_;
  std::vector<Task> tasks_, head_tasks_;  // a share for each thread; as few as can be
  Rows cos_sin_;                          // [row]
  Rows scratch_, scores_;                 // [thread], or the scores by head task
};

}  // namespace forerun
