// The K formats. A span's sums are whole numbers, exact in any order, and become floats only at its end.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

template <Format Kind>
struct Span {
  explicit Span(const IntegerBlock& first, int tiles) : first(first), prefetcher(first, kPlaneAhead, tiles) {
    expand_factors<Kind>(first, factors);
  }

  Ints factors[kFactors][kParts];
  IntegerBlock first;
  Prefetcher<Kind> prefetcher;
};

template <Format Kind, int First, int End, int Rows>
[[gnu::always_inline]] inline void add_quads(const IntegerBlock& block, const SpanInput* inputs, int index,
                                             const Ints* factors, Ints (&totals)[Rows][kParts]) {
  Ints dots[Rows][kParts];
  dot<Kind, First, End>(block, inputs, index, dots);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (int p = 0; p < kParts; ++p) totals[row][p] = add_block<Kind>(totals[row][p], dots[row][p], factors[p]);
}

template <Format Kind, int Rows>
[[gnu::noinline]] void span_tile(Span<Kind>& span, const SpanInput* inputs, Vector* sums) {
  constexpr int kQuads = kBlock / 4;
  IntegerBlock block = span.first;
  Ints totals[Rows][kParts] = {};
  Prefetcher<Kind> prefetch_block = span.prefetcher;  // a copy can stay in registers
#pragma GCC unroll 1
  for (int index = 0; index < kSpan; ++index, block.codes += kCacheLine) {
    prefetch_block();
    if constexpr (has_halves(Kind)) {
      add_quads<Kind, 0, kQuads / 2>(block, inputs, index, span.factors[2 * index], totals);
      add_quads<Kind, kQuads / 2, kQuads>(block, inputs, index, span.factors[2 * index + 1], totals);
    } else {
      add_quads<Kind, 0, kQuads>(block, inputs, index, span.factors[index], totals);
    }
  }
  span.prefetcher = prefetch_block;
  Scales<Kind> scales(block);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) sums[row] = scales.add_span(sums[row], totals[row], inputs[row], span.factors);
}

// Each span serves every row before the next is touched.
template <Format Kind>
void span_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  auto* inputs = reinterpret_cast<const SpanInput*>(product.rows.blocks) + first;
  int tiles = ceil_div(count, kTile), rows = ceil_div(count, tiles), taller = count - (rows - 1) * tiles;
  void (*tall)(Span<Kind>&, const SpanInput*, Vector*), (*low)(Span<Kind>&, const SpanInput*, Vector*);
  with_count(rows,
             [&](auto size) { tall = span_tile<Kind, size.value>, low = span_tile<Kind, most(size.value - 1, 1)>; });
  IntegerBlock block = integer_block(product.weights, first_block(product.weights, panel));
  for (int start = 0; start < product.weights.inputs; start += kSpan * kBlock, inputs += product.rows.count) {
    Span<Kind> span(block, tiles);
    for (int tile = 0, row = 0; tile < tiles; row += rows - (tile++ >= taller))
      (tile < taller ? tall : low)(span, inputs + row, sums + row);
    block.codes += kSpan * kCacheLine, block.factors += scaling_bytes(Kind);
    block.scales += scaling_bytes(Kind) / sizeof(Half);
  }
}

}  // namespace forerun::FORERUN_ISA
