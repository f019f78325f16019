// What is done with a panel's products: scaling, gating, and adding to the residual.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

constexpr int kRowsPerSweep = 120;  // their sums stay in the first-level cache

// Both are x times a sigmoid: (1 + tanh(y)) / 2 is the sigmoid of 2y.
inline Vector activate(Activation activation, Vector x) {
  Vector argument = activation == Activation::silu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  return x / (splat(1) + exp(splat(0) - argument));
}

inline Vector gated_by(Activation activation, Vector gate, Vector value) {
  if (activation != Activation::clamped_swiglu) return value * activate(activation, gate);
  constexpr float kLimit = 7, kSteepness = 1.702f;
  gate = min(gate, splat(kLimit));
  return (clamp(value, -kLimit, kLimit) + splat(1)) * (gate / (splat(1) + exp(gate * splat(-kSteepness))));
}

inline Vector soft_capped(Vector value, float cap) {
  Vector power = exp(value * splat(-2 / cap));
  return (splat(1) - power) / (splat(1) + power) * splat(cap);
}

// PanelSums(product, panel, first row, rows, sums) adds those rows' products to `sums`.
template <auto PanelSums>
void fill_panel(const Product& product, int panel) {
  alignas(kCacheLine) Vector sums[kRowsPerSweep], gates[kRowsPerSweep];
  bool gated = product.epilogue == Epilogue::gate;
  int source = product.first_panel + panel;
  for (int first = 0; first < product.rows.count; first += kRowsPerSweep) {
    int count = least(kRowsPerSweep, product.rows.count - first);
    // Another core read these lines last. Claiming them now saves a wait at the end.
    for (int row = 0; row < count; ++row)
      __builtin_prefetch(product.out + (first + row) * product.stride + panel * kPanel, 1);
    for (int row = 0; row < count; ++row) sums[row] = gates[row] = splat(0);
    if (gated) PanelSums(product, 2 * source, first, count, gates);
    PanelSums(product, gated ? 2 * source + 1 : source, first, count, sums);
    for (int row = 0; row < count; ++row) {
      float* out = product.out + (first + row) * product.stride + panel * kPanel;
      Vector scale = splat(product.rows.scales[first + row]);
      auto biased = [&](Vector sum, const float* bias) {
        return bias ? sum * scale + load(bias + source * kPanel) : sum * scale;
      };
      Vector value = biased(sums[row], product.bias);
      if (gated || product.epilogue == Epilogue::gate_by_out)
        value = gated_by(product.activation, gated ? biased(gates[row], product.gate_bias) : load(out), value);
      if (product.epilogue == Epilogue::soft_cap) value = soft_capped(value, product.cap);
      store(out, product.epilogue == Epilogue::add ? load(out) + value : value);
    }
  }
}

}  // namespace forerun::FORERUN_ISA
