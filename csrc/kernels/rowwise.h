// Kernels that work on one row: normalising, encoding, rotating and ranking.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

inline void rms_norm(const float* in, const float* gain, int size, float epsilon, float* out) {
  Vector squares = splat(0);
  for (int i = 0; i < size; i += kPanel) squares = fma(load(in + i), load(in + i), squares);
  Vector scale = splat(1 / __builtin_sqrtf(sum_of(squares) / size + epsilon));
  for (int i = 0; i < round_up(size, kBlock); i += kPanel)
    store(out + i, load(in + i) * scale * load_some(gain + least(i, size), size - i, 0));
}

// The step that brings the largest magnitude to `levels`.
inline float step_for(const float* in, int size, float levels) {
  Vector peak = splat(1e-30f);
  for (int i = 0; i < size; i += kPanel) peak = max(peak, abs(load(in + i)));
  return max_of(peak) / levels;
}

// Returns the sum of the rounded values. It is unsigned only so that garbage may wrap.
inline uint32_t round_block(const float* in, float step, int32_t* out) {
  for (int i = 0; i < kBlock; i += kPanel) store(out + i, load(in + i) * splat(1 / step));
  uint32_t sum = 0;
  for (int i = 0; i < kBlock; ++i) sum += out[i];
  return sum;
}

inline void encode_row(const float* in, int size, Format format, const EncodedRows& rows, int row) {
  constexpr float kWordLevels = 127 * 256;  // splits into two signed bytes, as NEON needs
  float row_step = rows.scales[row] = format == Format::q8 ? step_for(in, size, kWordLevels) : 1;
  int32_t rounded[kBlock];
  for (size_t at = row; size > 0; size -= kBlock, in += kBlock, at += rows.count) {
    if (format == Format::q8) {
      Q8Input& input = reinterpret_cast<Q8Input*>(rows.blocks)[at];
      input.offset = -128 * round_block(in, row_step, rounded);
      arrange(rounded, input);
    } else if (format == Format::q4) {
      Q4Input& input = reinterpret_cast<Q4Input*>(rows.blocks)[at];
      input.scale = step_for(in, kBlock, 127);
      input.offset = -8 * round_block(in, input.scale, rounded);
      for (int i = 0; i < kBlock; ++i) input.values[i] = static_cast<int8_t>(rounded[i]);
    } else {
      __builtin_memcpy(reinterpret_cast<FloatInput*>(rows.blocks) + at, in, sizeof(FloatInput));
    }
  }
}

inline void rotate(float* head, const float* turn, int head_dim) {
  int half = head_dim / 2;
  for (int i = 0; i < half; ++i) {
    float x = head[i], y = head[half + i], cosine = turn[i], sine = turn[half + i];
    head[i] = x * cosine - y * sine;
    head[half + i] = y * cosine + x * sine;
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
