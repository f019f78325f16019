// A stack of decoder layers, run over a batch of trees: a model's body, or the heads' Augmenting Block.
#pragma once

#include <functional>

#include "layers/stack_weights.h"
#include "memory/kv_cache.h"

namespace forerun {

struct TreeInput {
  KvCache* cache;
  std::vector<int> tokens;
  std::vector<int> parents;  // -1 for the root, which comes first; a parent precedes its children
  int n_logits;              // how many of the last nodes need an output
  int computed = 0;          // how many of the first nodes the cache holds from its last pass, which this one extends

  int rows() const { return static_cast<int>(tokens.size()) - computed; }
};

// The token of each row of a pass.
std::vector<int> new_tokens(const std::vector<TreeInput>& trees);

// Not thread-safe. Scratch memory grows to the largest pass so far and is then reused.
class DecoderStack {
 public:
  enum class Finish { all_nodes, output_nodes };

  DecoderStack(StackWeights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool);

  const CacheShape& cache_shape() const { return cache_shape_; }
  int width() const { return weights_.hidden; }
  int rows() const { return rows_; }
  int n_outputs() const { return static_cast<int>(output_rows_.size()); }

  // Checks the trees and lays out a pass. The caller then fills `hidden` with a row for each new node.
  void begin(const std::vector<TreeInput>& trees, int vocab_size);
  // Runs the layers, and copies the output nodes' rows to `outputs`. With Finish::output_nodes, the others' rows of
  // `hidden` are left unfinished. `poll` runs between layers and may throw, which leaves the caches as they were.
  void run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll);
  // Keeps a path from the root of the cache's last tree, and drops the other nodes.
  void commit(KvCache& cache, const std::vector<int>& path);

  Rows hidden, outputs;
  Linear linear;

 private:
  struct RopeTask {
    int tree, head, first_node, end_node;
  };
  struct AttentionTask {
    int tree, head, first_query, query_count;
  };

  void check(const std::vector<TreeInput>& trees, int vocab_size) const;
  void plan_rope(int index, const TreeInput& tree);
  void plan_attention(int index, const TreeInput& tree, int threads, std::vector<AttentionTask>& tasks) const;
  void compute_rope(const std::vector<TreeInput>& trees);
  float* bias_and_norm(const Layer& layer, int row, int head, const std::vector<float>& norm);
  void rope_and_store_kv(const std::vector<TreeInput>& trees, const Layer& layer, int cache_layer);
  void attend(const std::vector<TreeInput>& trees, int window, int cache_layer);
  Rows& mix(const std::vector<TreeInput>& trees, int index);
  void finish_layer(const Layer& layer, Rows& mixed, Rows& residual, int count);
  void add_to_residual(Rows& in, int count, const Matrix& weights, const std::vector<float>& norm, Rows& residual);
  void gather_outputs(Rows& from, Rows& to, int width);

  StackWeights weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int head_dim_;
  CacheShape cache_shape_;
  std::vector<int> cache_layers_;  // [layer]: its number among the recurrent layers, or among the others
  Experts experts_;
  Recurrence recurrence_;

  int rows_ = 0;
  std::vector<int> first_rows_, first_nodes_;  // [tree]
  std::vector<int> depths_, prefix_lengths_;   // [node]
  std::vector<int> output_rows_;               // [output]
  std::vector<RopeTask> rope_tasks_;
  std::vector<AttentionTask> attention_tasks_, head_tasks_;          // a share for each thread; as few as can be
  int slots_ = 0;                                                    // of the longest cache, with its tree
  Rows qkv_, attended_, gated_, branch_, cos_sin_, window_cos_sin_;  // [row]
  Rows attention_scratch_, scores_;                                  // [thread], or the scores by head task
};

}  // namespace forerun
