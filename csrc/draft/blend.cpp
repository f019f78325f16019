#include "draft/blend.h"

#include <algorithm>
#include <numeric>

namespace forerun {
namespace {

constexpr float kSmoothing = 0.01f;  // added before a logarithm: a source that is silent has not ruled a token out

// Where the weights settled with Clover-2 heads on SmolLM2-135M, over the built-in warm-up prompts. A draft model
// starts there too.
constexpr Blend::Values kInitialWeights = {0.2, 0.45, 0.2, -0.25, 0.85, 0.55, 0.25, 0.1, 0.15, 0.1, -0.25, 0, 0, -0.6};

// From 0 for a probability of 0 to 1 for certainty.
float log_scaled(float probability) { return rough_log(1 + probability / kSmoothing) / rough_log(1 + 1 / kSmoothing); }

}  // namespace

Blend::Blend(bool network_alone) : weights_(network_alone ? Values{} : kInitialWeights), network_alone_(network_alone) {
  mean_squares_.fill(0.05f);
}

void Blend::score(std::span<Candidate> candidates, int depth, float temperature) {
  float others = 0, heads = 0, best_other = 0, best_head = 0;
  for (const Candidate& candidate : candidates) {
    others += candidate.probability, best_other = std::max(best_other, candidate.probability);
    heads += candidate.network_probability, best_head = std::max(best_head, candidate.network_probability);
  }
  // With weights of zero, the result is the mean of the two.
  float share = network_alone_ ? 1 : 0.5f, none = std::max(1 - share * (others + heads), 1e-3f);
  float total = none, capped = std::min(temperature, 2.f);
  features_.clear();
  for (Candidate& candidate : candidates) {
    float other = candidate.probability, head = candidate.network_probability;
    const Values& features = features_.emplace_back(Values{1, other, head, log_scaled(other), log_scaled(head),
                                                           log_scaled(other) * log_scaled(head), best_other, best_head,
                                                           others, heads, head == best_head ? 0.5f : 0, capped,
                                                           capped * log_scaled(head), depth * 0.5f * log_scaled(head)});
    float score = std::inner_product(features.begin(), features.end(), weights_.begin(), 0.f);
    total += candidate.probability = share * (other + head) * std::exp(std::clamp(score, -20.f, 20.f));
  }
  for (Candidate& candidate : candidates) candidate.probability /= total;
}

void Blend::learn(std::span<const Candidate> candidates, int target) {
  Values gradient{};
  for (size_t index = 0; index < candidates.size(); ++index) {
    float error = candidates[index].probability - (candidates[index].token == target);
    for (int feature = 0; feature < kFeatures; ++feature) gradient[feature] += error * features_[index][feature];
  }
  float rate = 0.002f + 0.02f / (1 + ++tokens_seen_ / 500.f);
  for (int feature = 0; feature < kFeatures; ++feature) {
    mean_squares_[feature] += (gradient[feature] * gradient[feature] + 1e-4f - mean_squares_[feature]) * 0.01f;
    weights_[feature] -= rate * gradient[feature] / std::sqrt(mean_squares_[feature]);
  }
}

}  // namespace forerun
