// Weights times rows, a panel of outputs at a time.
#pragma once

#include "kernels/block_product.h"
#include "kernels/epilogue.h"
#include "kernels/kernels.h"
#include "kernels/span_product.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

constexpr ptrdiff_t kFloatAhead = 4096;  // bytes prefetched in the one stream of a float format

template <class T>
void float_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  auto* inputs = reinterpret_cast<const FloatInput*>(product.rows.blocks) + first;
  auto* block = reinterpret_cast<const FloatBlock<T>*>(product.weights.data) + first_block(product.weights, panel);
  for (int start = 0; start < product.weights.inputs; start += kBlock, ++block, inputs += product.rows.count)
    multiply_floats<T>({inputs->values, kBlock, block->values[0], kPanel, 0, kBlock, reinterpret_cast<float*>(sums),
                        kPanel, kFloatAhead},
                       count, 1);
}

inline void panel_sums(const Product& product, int panel, int first, int count, Vector* sums) {
  Format format = product.weights.format;
  if (format == Format::f32) return float_panel<float>(product, panel, first, count, sums);
  if (format == Format::f16) return float_panel<Half>(product, panel, first, count, sums);
  if (format == Format::bf16) return float_panel<BFloat>(product, panel, first, count, sums);
  with_integer_format(format, [&]<Format Kind>() {
    if constexpr (has_spans(Kind))
      span_panel<Kind>(product, panel, first, count, sums);
    else
      block_panel<Kind>(product, panel, first, count, sums);
  });
}

inline void multiply(const Product& product, int panel) { fill_panel<panel_sums>(product, panel); }

inline float stream(const uint8_t* data, size_t bytes) {
  constexpr int kStreams = 8;
  size_t length = bytes / kStreams / kCacheLine * kCacheLine;
  Vector top = splat(0);
  for (size_t at = 0; at < length; at += kCacheLine)
    for (int index = 0; index < kStreams; ++index) {
      prefetch(data + index * length + at, kPlaneAhead);
      top = max(top, load(reinterpret_cast<const float*>(data + index * length + at)));
    }
  return max_of(top);
}

}  // namespace forerun::FORERUN_ISA
