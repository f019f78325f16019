#include "draft/blend.h"

#include <algorithm>
#include <numeric>

namespace forerun {
namespace {

constexpr float kFaint = 0.01f;  // added before a logarithm: a source that is silent has not ruled a token out

// Where the weights settled with Clover-2 heads on SmolLM2-135M, over the built-in warm-up prompts.
constexpr Blend::Values kUsualWeights = {0.2, 0.45, 0.2, -0.25, 0.85, 0.55, 0.25, 0.1, 0.15, 0.1, -0.25, 0, 0, -0.6};

// From 0 for a probability of 0 to 1 for certainty.
float strength(float probability) { return rough_log(1 + probability / kFaint) / rough_log(1 + 1 / kFaint); }

}  // namespace

Blend::Blend(bool alone) : weights_(alone ? Blend::Values{} : kUsualWeights), alone_(alone) { squares_.fill(0.05f); }

void Blend::score(std::span<Candidate> candidates, int depth, float temperature) {
  float others = 0, hints = 0, best_other = 0, best_hint = 0;
  for (const Candidate& candidate : candidates) {
    others += candidate.probability, best_other = std::max(best_other, candidate.probability);
    hints += candidate.hint, best_hint = std::max(best_hint, candidate.hint);
  }
  // With weights of zero, the result is the mean of the two.
  float share = alone_ ? 1 : 0.5f, none = std::max(1 - share * (others + hints), 1e-3f);
  float total = none, heat = std::min(temperature, 2.f);
  features_.clear();
  for (Candidate& candidate : candidates) {
    float other = candidate.probability, hint = candidate.hint;
    const Values& features = features_.emplace_back(Values{
        1, other, hint, strength(other), strength(hint), strength(other) * strength(hint), best_other, best_hint,
        others, hints, hint == best_hint ? 0.5f : 0, heat, heat * strength(hint), depth * 0.5f * strength(hint)});
    float score = std::inner_product(features.begin(), features.end(), weights_.begin(), 0.f);
    total += candidate.probability = share * (other + hint) * std::exp(std::clamp(score, -20.f, 20.f));
  }
  for (Candidate& candidate : candidates) candidate.probability /= total;
}

void Blend::learn(std::span<const Candidate> candidates, int actual) {
  Values gradient{};
  for (size_t index = 0; index < candidates.size(); ++index) {
    float error = candidates[index].probability - (candidates[index].token == actual);
    for (int feature = 0; feature < kFeatures; ++feature) gradient[feature] += error * features_[index][feature];
  }
  float rate = 0.002f + 0.02f / (1 + ++lessons_ / 500.f);
  for (int feature = 0; feature < kFeatures; ++feature) {
    squares_[feature] += (gradient[feature] * gradient[feature] + 1e-4f - squares_[feature]) * 0.01f;
    weights_[feature] -= rate * gradient[feature] / std::sqrt(squares_[feature]);
  }
}

}  // namespace forerun
