// Kernels that work on one row: RMSNorm's factor, RoPE and top-k.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

inline float inverse_rms(const float* in, int size, float epsilon) {
  Vector squares = splat(0);
  for (int i = 0; i < size; i += kPanel) {
    Vector values = load_some(in + i, size - i, 0);
    squares = fma(values, values, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / size + epsilon);
}

inline void rope(float* head, const float* cos_sin, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    float x = head[i], y = head[pairs + i], cosine = cos_sin[i], sine = cos_sin[pairs + i];
    head[i] = x * cosine - y * sine;
    head[pairs + i] = y * cosine + x * sine;
  }
}

inline void top_k(const float* logits, int size, int k, int32_t* tokens, float* probabilities) {
  float* best = probabilities;
  for (int rank = 0; rank < k; ++rank) best[rank] = -kInfinity, tokens[rank] = 0;
  for (int start = 0; start < size; start += kPanel) {
    if (!any_above(load_some(logits + start, size - start, -kInfinity), best[k - 1])) continue;
    for (int token = start; token < least(start + kPanel, size); ++token) {
      if (!(logits[token] > best[k - 1])) continue;
      int rank = k - 1;
      for (; rank > 0 && logits[token] > best[rank - 1]; --rank)
        best[rank] = best[rank - 1], tokens[rank] = tokens[rank - 1];
      best[rank] = logits[token], tokens[rank] = token;
    }
  }
  // Only drafters read the probabilities, so the far tail can be left out of the sum.
  constexpr float kNegligible = 12;
  float peak = best[0];
  Vector total = splat(0);
  for (int start = 0; start < size; start += kPanel) {
    Vector values = load_some(logits + start, size - start, -kInfinity);
    if (any_above(values, peak - kNegligible)) total = total + exp(values - splat(peak));
  }
  float lanes[kPanel];
  store(lanes, exp(load_some(best, k, peak) - splat(peak)) / splat(most(sum_of(total), 1.f)));
  for (int rank = 0; rank < k; ++rank) probabilities[rank] = lanes[rank];
}

}  // namespace forerun::FORERUN_ISA
