// What is done with a panel's products: scaling, gating, and adding to the residual.
#pragma once

#include "kernels/adapter.h"
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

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

inline void finish_panel(const Product& product, int panel, int first, int count, const Vector* sums,
                         const Vector* gates) {
  int source = product.first_panel + panel;
  for (int row = 0; row < count; ++row) {
    float* out = product.out + (first + row) * product.stride + panel * kPanel;
    Vector scale = splat(product.rows.scales[first + row]);
    auto biased = [&](Vector sum, const float* bias) {
      return bias ? sum * scale + load(bias + source * kPanel) : sum * scale;
    };
    Vector value = biased(sums[row], product.bias);
    if (gates || product.epilogue == Epilogue::gate_by_out)
      value = gated_by(product.activation, gates ? biased(gates[row], product.gate_bias) : load(out), value);
    if (product.epilogue == Epilogue::soft_cap) value = soft_capped(value, product.cap);
    store(out, product.epilogue == Epilogue::add ? load(out) + value : value);
  }
}

template <auto PanelSums>
void in_turn(const Product& product, int panel, int first, int count, Vector* sums) {
  PanelSums(product, panel, first, count, sums);
  PanelSums(product, panel + 1, first, count, sums + kRowsPerSweep);
}

// PanelSums(product, panel, first row, rows, sums) adds those rows' products to `sums`. PairSums adds the next panel's
// too, kRowsPerSweep further on.
template <auto PanelSums, auto PairSums = in_turn<PanelSums>>
void fill_panels(const Product& product, int panel, int end) {
  alignas(kCacheLine) Vector sums[2 * kRowsPerSweep];
  bool gated = product.epilogue == Epilogue::gate;
  for (int panels; panel < end; panel += panels) {
    panels = gated ? 1 : least(2, end - panel);
    int source = (product.first_panel + panel) * (gated ? 2 : 1);
    if (product.reduced) prefetch_adapter(*product.weights.adapter, source, panels + gated);
    for (int first = 0; first < product.rows.count; first += kRowsPerSweep) {
      int count = least(kRowsPerSweep, product.rows.count - first);
      // Another core read these lines last. Claiming them now saves a wait at the end.
      for (int row = 0; row < count; ++row)
        for (int p = 0; p < panels; ++p)
          __builtin_prefetch(product.out + (first + row) * product.stride + (panel + p) * kPanel, 1);
      for (int row = 0; row < count; ++row) sums[row] = sums[kRowsPerSweep + row] = splat(0);
      (gated || panels == 2 ? PairSums : PanelSums)(product, source, first, count, sums);
      for (int p = 0; product.reduced && p < panels + gated; ++p)
        add_adapter(product, source + p, first, count, sums + p * kRowsPerSweep);
      for (int p = 0; p < panels; ++p)
        finish_panel(product, panel + p, first, count, sums + (p + gated) * kRowsPerSweep, gated ? sums : nullptr);
    }
  }
}

}  // namespace forerun::FORERUN_ISA
