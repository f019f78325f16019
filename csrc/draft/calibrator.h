// Weighs the evidence for each candidate into one probability, and learns from what came next.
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
  float hint = 0;  // the probability that trained heads give it
};

// One hidden layer scores each candidate; a softmax over the scores and "none of them" follows.
class Calibrator {
 public:
  static constexpr int kHidden = 32;
  // A row of kHidden weights for each feature, and the output's row last.
  static constexpr int kWeights = (kFeatures + 1) * kHidden;

  Calibrator();

  void score(const Features& context, std::span<Candidate> candidates);
  // One step of gradient descent on the candidates that were scored last.
  void learn(const Features& context, std::span<const Candidate> candidates, int actual);

  std::array<float, kWeights> weights;
  int64_t lessons = 0;

 private:
  using Layer = std::array<float, kHidden>;

  std::vector<Layer> hidden_;  // [candidate]
  std::array<float, kWeights> gradient_{}, squares_;
};

}  // namespace forerun
