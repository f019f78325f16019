// A mixture of experts. A pass's rows are sorted by expert, so that each expert is read once.
#pragma once

#include <optional>

#include "layers/linear.h"

namespace forerun {

// One that every token uses.
struct SharedExpert {
  std::optional<Matrix> logit;  // after the router's norm. Its sigmoid is the expert's weight
  std::vector<float> norm;
  std::vector<Matrix> gate_up;
  Matrix down;
  std::vector<float> out_norm = {};
};

// What is empty, the model does not have.
struct Router {
  std::vector<float> norm;
  Matrix matrix;                              // a row for each expert
  int used;                                   // experts for each token, at most kMaxTopK
  bool normalised;                            // their weights add up to 1, and not those of all the experts
  std::vector<float> bias = {}, scales = {};  // [expert]: of its logit, and of its weight
  std::vector<float> gate_bias = {}, up_bias = {}, down_bias = {};  // [expert][output]
  std::vector<float> out_norm = {};                                 // of the routed experts' sum
  std::optional<SharedExpert> shared = {};
  bool sigmoid = false;  // in place of a softmax. `bias` then comes after it, and counts only for the choice

  // Pads the gains and biases as the kernels need them, for experts of this width.
  void pad(int width);
};

// A row's bits do not depend on the rows beside it: its experts' outputs are kept apart, then added by rank.
class Experts {
 public:
  // Adds `scale` times the chosen experts' outputs for `count` rows to `sums`. The matrices hold one expert after
  // another, each in whole panels. `gate_up` is as in Layer, and `norm` comes before it.
  void add(Linear& linear, const Router& router, const float* norm, std::span<const Matrix> gate_up, const Matrix& down,
           float scale, RowSpan rows, int count, RowSpan sums);

 private:
  // A slot is one row's visit to one expert. An expert's slots lie together.
  struct Group {
    int expert, first_slot, slots;
  };
  struct Choice {
    int group, slot;
  };

  void route(Linear& linear, const Router& router, RowSpan rows, int count);
  void run_shared(Linear& linear, const Router& router, RowSpan rows, int count);
  void add_row(Linear& linear, const Router& router, int row, float scale, float* sum);
  void sort_by_expert();
  EncodedRows inputs_of(const Group& group, const Matrix& weights);
  void encode_rows(Linear& linear, const float* norm, const Matrix& weights, RowSpan rows, int count);
  void encode_gated(Linear& linear, const Matrix& weights, float scale);
  const float* reduce(Linear& linear, const Matrix& weights, RowSpan in, const float* norm);
  void multiply(Linear& linear, const Matrix& weights, const float* reduced, Epilogue epilogue, Rows& out,
                const float* bias = nullptr, const float* gate_bias = nullptr);

  int n_experts_ = 0, used_ = 0;
  std::vector<int32_t> experts_;  // [row][rank]
  std::vector<float> weights_;    // likewise
  std::vector<Choice> choices_;   // likewise
  std::vector<Group> groups_;
  std::vector<Choice> next_;                            // [expert]
  std::vector<float> scales_, reduced_;                 // [slot]
  Rows logits_, scores_;                                // [row]
  Rows shared_logits_, shared_gated_, shared_outputs_;  // [row]
  Rows one_row_;                                        // [thread], encoded
  Rows encoded_, gated_, outputs_;                      // [slot]
};

}  // namespace forerun
