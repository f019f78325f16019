// From whole sums to floats. Only these steps round, so every tiling of a product ends in them.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

[[gnu::always_inline]] inline Vector scales_of(Format format, const IntegerBlock& block) {
  return format == Format::mxfp4 ? load(reinterpret_cast<const Power*>(block.scales)) : load(block.scales);
}

template <Format Kind>
class Scales {
 public:
  [[gnu::always_inline]] explicit Scales(const IntegerBlock& block) : scale_(scales_of(Kind, block)) {
    if (!has_minimum(Kind)) return;
    Vector minimum = load(block.scales + kPanel);
    minimum_ = has_spans(Kind) ? splat(0) - minimum : fma(scale_, splat(code_zero(Kind)), minimum);
  }

  [[gnu::always_inline]] Vector add_block(Vector sum, const Ints* dots, const ByteInput& input) const {
    return add(sum, dots, splat(input.sum), input.scale);
  }

  [[gnu::always_inline]] Vector add_span(Vector sum, const Ints* totals, const SpanInput& input,
                                         const Ints (&factors)[kFactors][kParts]) const {
    Vector sums{};
    if constexpr (has_minimum(Kind))
      sums = by_part([&](int p) { return to_floats(weighted_sums<Kind>(factors, p, input.sums)); });
    return add(sum, totals, sums, input.scale);
  }

 private:
  [[gnu::always_inline]] Vector add(Vector sum, const Ints* dots, Vector input_sums, float step) const {
    Vector product = by_part([&](int p) { return to_floats(dots[p]); }) * scale_;
    return fma(has_minimum(Kind) ? fma(minimum_, input_sums, product) : product, splat(step), sum);
  }

  Vector scale_, minimum_{};
};

}  // namespace forerun::FORERUN_ISA
