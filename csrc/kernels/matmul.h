// Weights times rows. Each block of weights serves every row before the next is touched,
// so memory streams at an even pace and the first few rows cost no more than one.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

constexpr ptrdiff_t kPlaneAhead = 2048;  // bytes prefetched in each plane of an integer format
constexpr ptrdiff_t kFloatAhead = 4096;  // and in the one stream of a float format
constexpr int kRowsPerSweep = 120;       // their sums stay in the first-level cache

template <Format Kind, int First, int End, int Rows>
[[gnu::always_inline]] inline void add_quads(const IntegerBlock& block, const ByteInput* inputs, Vector* sums) {
  Ints dots[Rows][kParts];
  dot<Kind, First, End>(block, inputs, dots);
  Scales scales = scales_of(Kind, block);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    Vector product = by_part([&](int p) { return to_floats(dots[row][p]); }) * (First ? scales.second : scales.first);
    if (has_minimum(Kind)) product = fma(scales.second, splat(inputs[row].sum), product);
    sums[row] = fma(product, splat(inputs[row].scale), sums[row]);
  }
}

template <Format Kind, int Rows>
[[gnu::always_inline]] inline void integer_tile(const IntegerBlock& block, const ByteInput* inputs, Vector* sums) {
  constexpr int kQuads = kBlock / 4;
  add_quads<Kind, 0, has_halves(Kind) ? kQuads / 2 : kQuads, Rows>(block, inputs, sums);
  if constexpr (has_halves(Kind)) add_quads<Kind, kQuads / 2, kQuads, Rows>(block, inputs, sums);
}

// Calls body(block, inputs) for each block of a panel, while the later ones arrive.
template <Format Kind, class Body>
[[gnu::always_inline]] inline void for_blocks(const Product& product, int panel, int first, Body body) {
  constexpr int kPlanes = code_bits(Kind);
  IntegerBlock block = integer_block(product.weights, first_block(product.weights, panel));
  auto* inputs = reinterpret_cast<const ByteInput*>(product.rows.blocks) + first;
  int blocks = ceil_div(product.weights.inputs, kBlock), stride = product.rows.count;
  for (int done = 1; done <= blocks; ++done, inputs += stride) {
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) prefetch(block.codes + plane * block.plane, kPlaneAhead);
    prefetch(block.scales, kPlaneAhead);
    if (has_spans(Kind)) prefetch(block.factors, kPlaneAhead);
    body(block, inputs);
    block.codes += kCacheLine, block.factors += factor_count(Kind);
    if (done % blocks_per_scale(Kind) == 0) block.scales += scale_count(Kind);
  }
}

// All the rows, tile after tile in each block.
template <Format Kind, int LastRows>
[[gnu::noinline]] void sweep_in_memory(const Product& product, int panel, int first, int rows, Vector* sums) {
  for_blocks<Kind>(product, panel, first,
                   [&](const IntegerBlock& block, const ByteInput* inputs) __attribute__((always_inline)) {
                     int row = 0;
                     for (; row < rows - LastRows; row += kTile)
                       integer_tile<Kind, kTile>(block, inputs + row, sums + row);
                     integer_tile<Kind, LastRows>(block, inputs + row, sums + row);
                   });
}

// One tile's rows, whose sums never leave their registers.
template <Format Kind, int Rows>
[[gnu::noinline]] void sweep_in_registers(const Product& product, int panel, int first, Vector* sums) {
  Vector totals[Rows] = {};
  for_blocks<Kind>(product, panel, first,
                   [&](const IntegerBlock& block, const ByteInput* inputs)
                       __attribute__((always_inline)) { integer_tile<Kind, Rows>(block, inputs, totals); });
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) sums[row] = totals[row];
}

template <Format Kind>
void integer_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  if constexpr (kSumsFitRegisters) {
    for (int row = 0, tiles = ceil_div(count, kTile); tiles > 0; --tiles)
      with_count(ceil_div(count - row, tiles), [&](auto rows) {
        sweep_in_registers<Kind, rows.value>(product, panel, first + row, sums + row);
        row += rows.value;
      });
  } else {
    with_count((count - 1) % kTile + 1,
               [&](auto last) { sweep_in_memory<Kind, last.value>(product, panel, first, count, sums); });
  }
}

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
  for (int row = 0; row < count; ++row) sums[row] = splat(0);
  switch (product.weights.format) {
    case Format::f32: return float_panel<float>(product, panel, first, count, sums);
    case Format::f16: return float_panel<Half>(product, panel, first, count, sums);
    case Format::bf16: return float_panel<BFloat>(product, panel, first, count, sums);
    case Format::q8: return integer_panel<Format::q8>(product, panel, first, count, sums);
    case Format::q4: return integer_panel<Format::q4>(product, panel, first, count, sums);
    case Format::q8_0: return integer_panel<Format::q8_0>(product, panel, first, count, sums);
    case Format::q4_1: return integer_panel<Format::q4_1>(product, panel, first, count, sums);
    case Format::q5_0: return integer_panel<Format::q5_0>(product, panel, first, count, sums);
    case Format::q5_1: return integer_panel<Format::q5_1>(product, panel, first, count, sums);
    case Format::q4_k: return integer_panel<Format::q4_k>(product, panel, first, count, sums);
    case Format::q5_k: return integer_panel<Format::q5_k>(product, panel, first, count, sums);
    case Format::q6_k: return integer_panel<Format::q6_k>(product, panel, first, count, sums);
  }
}

// Both are x times a sigmoid: (1 + tanh(y)) / 2 is the sigmoid of 2y.
inline Vector activate(Activation activation, Vector x) {
  Vector argument = activation == Activation::silu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  return x / (splat(1) + exp(splat(0) - argument));
}

inline void multiply(const Product& product, int panel) {
  alignas(kCacheLine) Vector sums[kRowsPerSweep], gates[kRowsPerSweep];
  bool gated = product.epilogue == Epilogue::gate;
  for (int first = 0; first < product.rows.count; first += kRowsPerSweep) {
    int count = least(kRowsPerSweep, product.rows.count - first);
    // Another core read these lines last. Claiming them now saves a wait at the end.
    for (int row = 0; row < count; ++row)
      __builtin_prefetch(product.out + (first + row) * product.stride + panel * kPanel, 1);
    if (gated) panel_sums(product, 2 * panel, first, count, gates);
    panel_sums(product, gated ? 2 * panel + 1 : panel, first, count, sums);
    for (int row = 0; row < count; ++row) {
      float* out = product.out + (first + row) * product.stride + panel * kPanel;
      Vector scale = splat(product.rows.scales[first + row]);
      Vector value = sums[row] * scale;
      if (gated || product.epilogue == Epilogue::gate_by_out)
        value = value * activate(product.activation, gated ? gates[row] * scale : load(out));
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
