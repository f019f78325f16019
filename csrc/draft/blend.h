// Combines the trained heads' probability for each candidate with the calibrator's. Learns online.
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

  // With `heads_only`, the other sources are switched off.
  explicit Blend(bool heads_only);

  // Replaces each candidate's probability with the blend of it and its head_probability.
  void score(std::span<Candidate> candidates, int depth, float temperature);
  // One step of gradient descent on the candidates that were scored last. `target` is the token that came.
  void learn(std::span<const Candidate> candidates, int target);

 private:
  Values weights_;
  bool heads_only_;
  int64_t tokens_seen_ = 0;
  Values mean_squares_;
  std::vector<Values> features_;  // [candidate]
};

}  // namespace forerun
