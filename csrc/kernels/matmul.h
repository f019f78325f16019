// Weights times rows, a panel of outputs at a time.
#pragma once

#include "kernels/block_product.h"
#include "kernels/epilogue.h"
#include "kernels/kernels.h"
#include "kernels/span_product.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

constexpr int kLeastPairedRows = 4;      // fewer only wait for memory, which serves one panel a little faster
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

template <int Panels>
void integer_panels(const Product& product, int panel, int first, int count, Vector* sums) {
  with_integer_format(product.weights.format, [&]<Format Kind>() {
    if constexpr (has_spans(Kind))
      span_panels<Kind, Panels>(product, panel, first, count, sums);
    else
      block_panels<Kind, Panels>(product, panel, first, count, sums);
  });
}

inline void panel_sums(const Product& product, int panel, int first, int count, Vector* sums) {
  Format format = product.weights.format;
  if (format == Format::f32) return float_panel<float>(product, panel, first, count, sums);
  if (format == Format::f16) return float_panel<Half>(product, panel, first, count, sums);
  if (format == Format::bf16) return float_panel<BFloat>(product, panel, first, count, sums);
  integer_panels<1>(product, panel, first, count, sums);
}

inline void pair_sums(const Product& product, int panel, int first, int count, Vector* sums) {
  bool together = kMostPanels == 2 && count >= kLeastPairedRows && is_integer(product.weights.format);
  (together ? integer_panels<kMostPanels> : in_turn<panel_sums>)(product, panel, first, count, sums);
}

inline void multiply(const Product& product, int first, int end) {
  fill_panels<panel_sums, pair_sums>(product, first, end);
}

inline float stream(const uint8_t* data, size_t bytes) {
  constexpr int kStreams = 8;
  size_t length = bytes / kStreams / kCacheLine * kCacheLine;
  Vector top = splat(0);
  for (size_t at = 0; at < length; at += kCacheLine)
    for (int index = 0; index < kStreams; ++index) {
      prefetch(data + index * length + at, plane_ahead(Format::q4));
      top = max(top, load(reinterpret_cast<const float*>(data + index * length + at)));
    }
  return max_of(top);
}

}  // namespace forerun::FORERUN_ISA
