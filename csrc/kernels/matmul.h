// Weights times rows. Each block of weights serves every row before the next is touched,
// so memory streams at an even pace and the first few rows cost no more than one.
#pragma once

#include "kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

constexpr ptrdiff_t kPlaneAhead = 512;   // bytes prefetched in each plane of an integer format
constexpr ptrdiff_t kFloatAhead = 4096;  // and in the one stream of a float format
constexpr int kRowsPerSweep = 120;       // their sums stay in the first-level cache

using Sums = float[kPanel];

template <Format Kind, int Rows>
[[gnu::always_inline]] inline void integer_tile(const IntegerBlock& block, const ByteInput* inputs, Sums* sums) {
  Ints dots[Rows][kParts];
  dot<Kind>(block, inputs, dots);
  Vector scales = load(block.scales);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    Vector exact = by_part([&](int p) { return to_floats(dots[row][p]); });
    store(sums[row], fma(exact, scales * splat(inputs[row].scale), load(sums[row])));
  }
}

template <Format Kind, int LastRows>
[[gnu::noinline]] void integer_sweep(IntegerBlock block, int blocks, const ByteInput* inputs, int stride, int rows,
                                     Sums* sums) {
  constexpr int kPlanes = code_planes(Kind);
  for (; blocks > 0; --blocks, block.codes += kCacheLine, block.scales += kPanel, inputs += stride) {
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) prefetch(block.codes + plane * block.plane, kPlaneAhead);
    prefetch(block.scales, kPlaneAhead);
    int row = 0;
    for (; row < rows - LastRows; row += kTile) integer_tile<Kind, kTile>(block, inputs + row, sums + row);
    integer_tile<Kind, LastRows>(block, inputs + row, sums + row);
  }
}

template <Format Kind>
void integer_panel(const Product& product, int panel, int first, int count, Sums* sums) {
  const Matrix& weights = product.weights;
  with_count((count - 1) % kTile + 1, [&](auto last) {
    integer_sweep<Kind, last.value>(
        integer_block(weights, first_block(weights, panel)), ceil_div(weights.inputs, kBlock),
        reinterpret_cast<const ByteInput*>(product.rows.blocks) + first, product.rows.count, count, sums);
  });
}

template <class T>
void float_panel(const Product& product, int panel, int first, int count, Sums* sums) {
  auto* inputs = reinterpret_cast<const FloatInput*>(product.rows.blocks) + first;
  auto* block = reinterpret_cast<const FloatBlock<T>*>(product.weights.data) + first_block(product.weights, panel);
  for (int start = 0; start < product.weights.inputs; start += kBlock, ++block, inputs += product.rows.count)
    multiply_floats<T>({inputs->values, kBlock, block->values[0], kPanel, 0, kBlock, sums[0], kPanel, kFloatAhead},
                       count, 1);
}

inline void panel_sums(const Product& product, int panel, int first, int count, Sums* sums) {
  for (int row = 0; row < count; ++row) store(sums[row], splat(0));
  switch (product.weights.format) {
    case Format::f32: return float_panel<float>(product, panel, first, count, sums);
    case Format::f16: return float_panel<Half>(product, panel, first, count, sums);
    case Format::bf16: return float_panel<BFloat>(product, panel, first, count, sums);
    case Format::q8: return integer_panel<Format::q8>(product, panel, first, count, sums);
    case Format::q4: return integer_panel<Format::q4>(product, panel, first, count, sums);
  }
}

inline void multiply(const Product& product, int panel) {
  alignas(kCacheLine) Sums sums[kRowsPerSweep], gates[kRowsPerSweep];
  bool gated = product.epilogue == Epilogue::gate;
  for (int first = 0; first < product.rows.count; first += kRowsPerSweep) {
    int count = least(kRowsPerSweep, product.rows.count - first);
    if (gated) panel_sums(product, 2 * panel, first, count, gates);
    panel_sums(product, gated ? 2 * panel + 1 : panel, first, count, sums);
    for (int row = 0; row < count; ++row) {
      float* out = product.out + (first + row) * product.stride + panel * kPanel;
      Vector scale = splat(product.rows.scales[first + row]);
      Vector value = load(sums[row]) * scale;
      if (gated) {
        Vector gate = load(gates[row]) * scale;
        value = value * (gate / (splat(1) + exp(splat(0) - gate)));
      }
      store(out, product.epilogue == Epilogue::add ? load(out) + value : value);
    }
  }
}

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
