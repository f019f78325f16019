// A stack of decoder layers, run over a batch of trees: a model's body, or a draft head's layers.
#pragma once

#include <functional>

#include "layers/self_attention.h"

namespace forerun {

// Not thread-safe. Scratch memory grows to the largest pass so far and is then reused.
class DecoderStack {
 public:
  enum class Finish { all_nodes, output_nodes };

  DecoderStack(StackWeights weights, CacheType cache_type, const Kernels& kernels, ThreadPool& pool);

  const CacheShape& cache_shape() const { return cache_shape_; }
  int width() const { return weights_.hidden; }
  int layers() const { return static_cast<int>(weights_.layers.size()); }
  int last_to_store() const { return last_to_store_; }
  int rows() const { return pass_.rows(); }
  std::span<const int> output_rows() const { return pass_.output_rows; }
  int n_outputs() const { return static_cast<int>(pass_.output_rows.size()); }

  // Checks the trees and lays out a pass. The caller then fills `hidden` with a row for each new node.
  void begin(const std::vector<TreeInput>& trees, int vocab_size);
  // Runs the layers, and copies the output nodes' rows to `outputs`. With Finish::output_nodes, the others lose their
  // rows as soon as their keys and values are stored. `poll` runs between layers and may throw, which leaves the caches
  // as they were.
  void run(const std::vector<TreeInput>& trees, Finish finish, const std::function<void()>& poll);
  // In place of `run`, for chains: every layer makes their keys and values from `hidden` after this norm, and the
  // caches keep them. This is how a block drafter reads a text.
  void add_context(const std::vector<TreeInput>& chains, std::span<const float> norm);
  // Keeps a path from the root of the cache's last tree, and drops the other nodes.
  void commit(KvCache& cache, const std::vector<int>& path);

  // If the first layer has no norm before its attention, as in EAGLE-3, it projects `joined`, which is twice as wide.
  bool takes_joined() const { return !weights_.layers.empty() && weights_.layers[0].attention_norm.empty(); }

  Rows hidden, joined, outputs;
  Linear linear;

 private:
  void check(const std::vector<TreeInput>& trees, int vocab_size) const;
  void plan_attention();
  void embed_for_layers(const std::vector<TreeInput>& trees);
  Rows& mix(int index);
  void narrow(const std::vector<TreeInput>& trees, Rows& mixed, int mixed_width);
  void finish_layer(int index, Rows& mixed);
  void feed_forward(const Layer& layer);
  void take_embedding(int index);
  void add_product(Rows& in, const Matrix& weights, const std::vector<float>& norm,
                   const std::optional<SlotConvolution>& convolution = {});
  void add_branch(const std::vector<float>& norm);
  void gather_outputs(Rows& from, Rows& to, int width);

  StackWeights weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  CacheShape cache_shape_;
  std::vector<int> cache_layers_;  // [layer]: the place of its state, or of its keys, among those of its kind
  int last_to_store_ = 0;          // the last layer that adds to the cache
  PassLayout pass_;
  std::optional<SelfAttention> attention_[2];  // [sliding]
  Experts experts_;
  Recurrence recurrence_;
  SlotConvolver convolver_;
  Rows qkv_, gated_, branch_, embeddings_, embedding_gates_, gated_embedding_;  // [row]
  Rows table_row_;                                                              // [thread]
};

}  // namespace forerun
