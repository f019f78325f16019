// Turns each candidate's features into the probability that it is accepted. Learns online.
#pragma once

#include <span>
#include <vector>

#include "draft/features.h"

namespace forerun {

struct Candidate {
  explicit Candidate(int token) : token(token) {}

  int token;
  Features features;
  float probability = 0;
  float network_probability = 0;  // from a draft network, if there is one
};

// One hidden layer scores each candidate; a softmax over the scores and "none of them" follows.
class Calibrator {
 public:
  static constexpr int kHidden = 32;
  // A row of kHidden weights for each feature, and the output's row last.
  static constexpr int kWeights = (kFeatures + 1) * kHidden;

  Calibrator();

  void score(const Features& context, std::span<Candidate> candidates);
  // One step of gradient descent on the candidates that were scored last. `target` is the token that came.
  void learn(const Features& context, std::span<const Candidate> candidates, int target);

  std::array<float, kWeights> weights;
  int64_t tokens_seen = 0;

 private:
  using Layer = std::array<float, kHidden>;

  std::vector<Layer> hidden_;  // [candidate]
  std::array<float, kWeights> gradient_{}, mean_squares_;
};

}  // namespace forerun
