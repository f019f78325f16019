// Combines a network's probability for each candidate with the calibrator's. Learns online.
#pragma once

#include <span>

#include "draft/calibrator.h"

namespace forerun {

// A softmax over the candidates and "none of them", linear in a few features of the two probabilities. It is
// small enough to fit any network within an answer or two, so it is not stored, and tables do not depend on one.
class Blend {
 public:
  static constexpr int kFeatures = 14;
  using Values = std::array<float, kFeatures>;

  explicit Blend(bool network_alone);

  // Replaces each candidate's probability with the blend of it and its network_probability.
  void score(std::span<Candidate> candidates, int depth, float temperature);
  // One step of gradient descent on the candidates that were scored last. `target` is the token that came.
  void learn(std::span<const Candidate> candidates, int target);

 private:
  Values weights_;
  bool network_alone_;
  int64_t tokens_seen_ = 0;
  Values mean_squares_;
  std::vector<Values> features_;  // [candidate]
};

}  // namespace forerun
