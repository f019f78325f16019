#include "draft/calibrator.h"

#include <algorithm>
#include <random>

namespace forerun {
namespace {

constexpr int kHidden = Calibrator::kHidden;
constexpr int kOutput = kFeatures * kHidden;
constexpr float kScoreOffset = -3;  // an untrained calibrator expects little of any candidate
constexpr int kTokensPerUpdate = 4;

void add_scaled(float* __restrict to, const float* __restrict from, float scale) {
  for (int unit = 0; unit < kHidden; ++unit) to[unit] += scale * from[unit];
}

}  // namespace

Calibrator::Calibrator() {
  std::minstd_rand random;
  for (float& weight : weights) weight = (static_cast<int>(random() % 2001) - 1000) * 2.5e-4f;
  mean_squares_.fill(1e-2f);
}

void Calibrator::score(const Features& context, std::span<Candidate> candidates) {
  Layer shared{};
  for (auto [feature, value] : context) add_scaled(shared.data(), &weights[feature * kHidden], value);
  hidden_.resize(candidates.size());
  float total = 1;
  for (size_t index = 0; index < candidates.size(); ++index) {
    Layer hidden = shared;
    for (auto [feature, value] : candidates[index].features)
      add_scaled(hidden.data(), &weights[feature * kHidden], value);
    for (float& unit : hidden) unit = unit > 0 ? unit : 0;
    float sums[4] = {};  // four, so that the compiler may use one vector
    for (int unit = 0; unit < kHidden; unit += 4)
      for (int lane = 0; lane < 4; ++lane) sums[lane] += hidden[unit + lane] * weights[kOutput + unit + lane];
    float score = sums[0] + sums[1] + sums[2] + sums[3] + kScoreOffset;
    total += candidates[index].probability = std::exp(score > -30 ? std::min(score, 30.f) : -30);
    hidden_[index] = hidden;
  }
  for (Candidate& candidate : candidates) candidate.probability /= total;
}

void Calibrator::learn(const Features& context, std::span<const Candidate> candidates, int target) {
  Layer shared{};
  for (size_t index = 0; index < candidates.size(); ++index) {
    float error = candidates[index].probability - (candidates[index].token == target);
    if (std::fabs(error) < 1e-3f) continue;
    add_scaled(&gradient_[kOutput], hidden_[index].data(), error);
    Layer slope;
    for (int unit = 0; unit < kHidden; ++unit) slope[unit] = weights[kOutput + unit] * (hidden_[index][unit] > 0);
    for (auto [feature, value] : candidates[index].features)
      add_scaled(&gradient_[feature * kHidden], slope.data(), error * value);
    add_scaled(shared.data(), slope.data(), error);
  }
  for (auto [feature, value] : context) add_scaled(&gradient_[feature * kHidden], shared.data(), value);
  if (++tokens_seen % kTokensPerUpdate) return;

  // RMSProp: fast at first, then slow enough to be steady, but never so slow that it stops adapting.
  float rate = 0.0004f + 0.01f / (1 + tokens_seen / 2000.f);
  for (int i = 0; i < kWeights; ++i) {
    mean_squares_[i] += (gradient_[i] * gradient_[i] + 1e-6f - mean_squares_[i]) * 0.005f;
    weights[i] -= rate * gradient_[i] / std::sqrt(mean_squares_[i]);
  }
  gradient_.fill(0);
}

}  // namespace forerun
