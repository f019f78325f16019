// What turns a block's levels into weights, in each integer format.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// weight = first * level, plus `second` if the format has a minimum. If it has halves, `second` is the later one's
// scale.
struct Scales {
  Vector first, second;
};

// The products are exact: a float16 times a byte fits a float.
[[gnu::always_inline]] inline Scales scales_of(Format format, const IntegerBlock& block) {
  Vector first = load(block.scales), second = has_minimum(format) ? load(block.scales + kPanel) : first;
  if (has_spans(format)) first = first * load(block.factors), second = second * load(block.factors + kPanel);
  return {first, has_minimum(format) ? fma(first, splat(code_zero(format)), second) : second};
}

}  // namespace forerun::FORERUN_ISA
