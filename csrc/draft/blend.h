// Weighs what trained heads say of each candidate against what the other sources say, and learns from what came next.
#pragma once

#include <span>

#include "draft/calibrator.h"

namespace forerun {

// A softmax over the candidates and "none of them", linear in a few features of the two probabilities. It is
// small enough to fit any heads within an answer or two, so it is not stored, and tables do not depend on heads.
class Blend {
 public:
  static constexpr int kFeatures = 14;
  using Values = std::array<float, kFeatures>;

  // `alone` says that there are no other sources.
  explicit Blend(bool alone);

  // Replaces each candidate's probability with the blend of it and its hint.
  void score(std::span<Candidate> candidates, int depth, float temperature);
  // One step of gradient descent on the candidates that were scored last.
  void learn(std::span<const Candidate> candidates, int actual);

 private:
  Values weights_;
  bool alone_;
  int64_t lessons_ = 0;
  Values squares_;
  std::vector<Values> features_;  // [candidate]
};

}  // namespace forerun
