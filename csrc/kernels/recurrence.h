// The kernels of recurrent layers, and the gates that other layers have too.
#pragma once

#include "kernels/epilogue.h"

namespace forerun::FORERUN_ISA {

inline void convolve(Convolution convolution) {
  auto [inputs, column, weights, taps, tap_stride, bias, silu, size, out] = convolution;
  for (int i = 0; i < size; i += kPanel) {
    Vector sum = bias ? load(bias + i) : splat(0);
    for (int tap = 0; tap < taps; ++tap)
      sum = fma(load(inputs[tap] + column + i), load(weights + tap * tap_stride + i), sum);
    store(out + i, silu ? activate(Activation::silu, sum) : sum);
  }
}

// The sum of factors[i] * row(i), in four chains, so that no addition waits for the last.
template <class Row>
[[gnu::always_inline]] inline Vector weighted_rows(const float* factors, int count, Row row) {
  Vector sums[] = {splat(0), splat(0), splat(0), splat(0)};
  for (int first = 0; first < count; first += 4)
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] = fma(splat(factors[first + i]), row(first + i), sums[i]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <bool DeltaRule>
void state_step_by(const StateStep step) {
  Vector decay = splat(step.decay), added = load(step.value);
  auto first_read = [&](int i) {
    prefetch(step.from + i * kPanel, step.key_dim * kCacheLine);  // the next panel
    return load(step.from + i * kPanel);
  };
  if constexpr (DeltaRule) added = added - weighted_rows(step.key, step.key_dim, first_read) * decay;
  added = added * splat(step.beta);
  auto update = [&](int i) {
    Vector row = fma(splat(step.key[i]), added, (DeltaRule ? load(step.from + i * kPanel) : first_read(i)) * decay);
    store(step.to + i * kPanel, row);
    return row;
  };
  if (step.query) return store(step.out, weighted_rows(step.query, step.key_dim, update));
  for (int i = 0; i < step.key_dim; ++i) update(i);
}

inline void state_step(StateStep step) { (step.delta_rule ? state_step_by<true> : state_step_by<false>)(step); }

inline void gate(float* values, const float* gates, int size, Gate kind) {
  for (int i = 0; i < size; i += kPanel) {
    Vector x = load_some(gates + i, size - i, 0);
    Vector factor = kind == Gate::sigmoid ? splat(1) / (splat(1) + exp(splat(0) - x))
                                          : activate(kind == Gate::silu ? Activation::silu : Activation::gelu_tanh, x);
    store(values + i, load(values + i) * factor);
  }
}

}  // namespace forerun::FORERUN_ISA
