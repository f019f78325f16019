// Weights times rows. Each block of weights serves every row before the next is touched,
// so memory streams at an even pace and the first few rows cost no more than one.
#pragma once

#include "kernels.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

constexpr ptrdiff_t kPrefetchBytes = 2048;
constexpr int kCacheLine = 64;
constexpr int kRowsPerSweep = 120;  // their sums stay in the first-level cache

using Sums = float[kPanel];

inline Vector scale_of(Vector weight_scales, const Q8Input&) { return weight_scales; }
inline Vector scale_of(Vector weight_scales, const Q4Input& input) { return weight_scales * splat(input.scale); }

template <int Rows, class Block, class Input>
[[gnu::always_inline]] inline void integer_tile(const Block& block, const Input* inputs, Sums* sums) {
  Ints dots[Rows][kParts];
  dot(block, inputs, dots);
  Vector scales = load(block.scales);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    Vector exact = by_part([&](int p) { return to_floats(dots[row][p]); });
    store(sums[row], fma(exact, scale_of(scales, inputs[row]), load(sums[row])));
  }
}

template <int LastRows, class Block, class Input>
[[gnu::noinline]] void integer_sweep(const Block* block, int blocks, const Input* inputs, int stride, int rows,
                                     Sums* sums) {
  for (const Block* end = block + blocks; block < end; ++block, inputs += stride) {
#pragma GCC unroll 16
    for (size_t line = 0; line < sizeof(Block); line += kCacheLine) prefetch(block, kPrefetchBytes + line);
    int row = 0;
    for (; row < rows - LastRows; row += kTile) integer_tile<kTile>(*block, inputs + row, sums + row);
    integer_tile<LastRows>(*block, inputs + row, sums + row);
  }
}

template <class Block, class Input>
void integer_panel(const uint8_t* panel, int blocks, const EncodedRows& rows, int first, int count, Sums* sums) {
  with_count((count - 1) % kTile + 1, [&](auto last) {
    integer_sweep<last.value>(reinterpret_cast<const Block*>(panel), blocks,
                              reinterpret_cast<const Input*>(rows.blocks) + first, rows.count, count, sums);
  });
}

template <class T>
void float_panel(const uint8_t* panel, int blocks, const EncodedRows& rows, int first, int count, Sums* sums) {
  auto* inputs = reinterpret_cast<const FloatInput*>(rows.blocks) + first;
  auto* weights = reinterpret_cast<const FloatBlock<T>*>(panel);
  for (int block = 0; block < blocks; ++block, inputs += rows.count)
    multiply_floats<T>({inputs->values, kBlock, weights[block].values[0], kPanel, 0, kBlock, sums[0], kPanel,
                        kPrefetchBytes},
                       count, 1);
}

inline void panel_sums(const Product& product, int panel, int first, int count, Sums* sums) {
  const Matrix& weights = product.weights;
  const uint8_t* data = weights.data + panel * panel_bytes(weights.format, weights.inputs);
  int blocks = ceil_div(weights.inputs, kBlock);
  for (int row = 0; row < count; ++row) store(sums[row], splat(0));
  switch (weights.format) {
    case Format::f32: return float_panel<float>(data, blocks, product.rows, first, count, sums);
    case Format::f16: return float_panel<Half>(data, blocks, product.rows, first, count, sums);
    case Format::bf16: return float_panel<BFloat>(data, blocks, product.rows, first, count, sums);
    case Format::q8: return integer_panel<Q8Block, Q8Input>(data, blocks, product.rows, first, count, sums);
    case Format::q4: return integer_panel<Q4Block, Q4Input>(data, blocks, product.rows, first, count, sums);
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
  Vector top = splat(0);
  for (size_t at = 0; at + kCacheLine <= bytes; at += kCacheLine) {
    prefetch(data + at, kPrefetchBytes);
    top = max(top, load(reinterpret_cast<const float*>(data + at)));
  }
  return max_of(top);
}

}  // namespace forerun::FORERUN_ISA
