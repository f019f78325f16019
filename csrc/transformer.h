// The forward pass of a Llama-architecture model over a batch of token trees.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels.h"
#include "kv_cache.h"
#include "thread_pool.h"

namespace forerun {

struct Layer {
  std::vector<float> attention_norm, mlp_norm;
  Matrix qkv, out;
  Matrix gate_up;  // panels of the gate and of the up projection, in turn
  Matrix down;
};

// The matrices' memory belongs to the caller.
struct Weights {
  int heads, kv_heads, context;
  float epsilon;
  std::vector<float> frequencies;  // of the rotary embedding: head_dim / 2
  Matrix embedding, head;
  std::vector<float> final_norm;
  std::vector<Layer> layers;
};

struct TreeInput {
  KvCache* cache;
  std::vector<int> tokens;
  std::vector<int> parents;  // -1 for the root, which comes first; a parent precedes its children
  int scored;                // how many of the last nodes need logits
};

// Not thread-safe. Scratch memory grows to the largest pass so far and is then reused.
class Transformer {
 public:
  Transformer(Weights weights, bool half_cache, const Kernels& kernels, ThreadPool& pool);

  const CacheShape& cache_shape() const { return cache_shape_; }
  int vocabulary() const { return weights_.head.outputs; }
  int logits_stride() const { return round_up(vocabulary(), kPanel); }

  // Writes a row of logits_stride() floats for each scored node. `poll` runs between layers
  // and may throw, which abandons the pass and leaves the caches as they were.
  void forward(const std::vector<TreeInput>& trees, std::span<float> logits, const std::function<void()>& poll);

 private:
  // A matrix of floats whose rows start on cache lines and are padded with zeros to whole blocks.
  class Rows {
   public:
    void reserve(int rows, size_t width);
    float* operator[](int row) { return lines_[row * stride_ / kPanel].values; }
    size_t stride() const { return stride_; }

   private:
    struct alignas(64) Line {
      float values[kPanel];
    };
    std::vector<Line> lines_;
    size_t stride_ = 0;
  };

  struct AttentionTask {
    int tree, head, first_query, query_count;
  };

  void check(const std::vector<TreeInput>& trees, size_t logits_size) const;
  void lay_out(const std::vector<TreeInput>& trees);
  void plan_attention(int tree, int nodes, int threads);
  void embed(const std::vector<TreeInput>& trees);
  void attend(const std::vector<TreeInput>& trees, int layer);
  // out (epilogue)= weights * the chosen rows of `in`, normalised first if there is a gain.
  void project(Rows& in, const std::vector<int>& rows, const float* gain, const Matrix& weights, Epilogue epilogue,
               float* out, size_t stride);

  Weights weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int head_dim_;
  CacheShape cache_shape_;

  std::vector<int> first_rows_;                           // [tree]
  std::vector<int> depths_, trunks_, all_rows_, scored_;  // [row]
  std::vector<AttentionTask> attention_tasks_;
  Rows hidden_, qkv_, attended_, gated_, turns_;  // [row]
  Rows attention_scratch_;                        // [thread]
  Rows encoded_;
  std::vector<float> encoded_scales_;
};

}  // namespace forerun
