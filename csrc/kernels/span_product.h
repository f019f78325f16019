// The K formats. A span's sums are whole numbers, exact in any order, and become floats only at its end.
#pragma once

#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

template <Format Kind, int Panels>
struct Span {
  Span(const IntegerBlock& first, size_t apart, int tiles)
      : first(first), apart(apart), prefetcher(first, (Panels - 1) * apart + plane_ahead(Kind), tiles) {}

  Ints factors[Panels][kFactors][kParts];
  IntegerBlock first;
  size_t apart;  // from its codes to the second panel's
  Prefetcher<Kind, Panels> prefetcher;
};

template <int First, int End, Format Kind, int Panels, class Block, int Rows, int Parts>
[[gnu::always_inline]] inline void add_quads(const Span<Kind, Panels>& span, const Block& block, size_t apart,
                                             const SpanInput* inputs, int index, Ints (&totals)[Rows][Parts]) {
  Ints dots[Rows][Parts];
  dot<Kind, First, End>(block, apart, inputs, index, dots);
  int factor = has_halves(Kind) ? 2 * index + (First > 0) : index;
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (int p = 0; p < Parts; ++p)
      totals[row][p] = add_block<Kind>(totals[row][p], dots[row][p], span.factors[p / kParts][factor][p % kParts]);
}

template <Format Kind, int Panels, int Rows, class Block>
[[gnu::noinline]] void span_tile(Span<Kind, Panels>& span, const Block& first, const SpanInput* inputs, Vector* sums) {
  constexpr int kQuads = kBlock / 4;
  Block block = first;
  size_t apart = std::is_same_v<Block, UnpackedBlock> ? UnpackedBlock::kSpanBytes : span.apart;
  Ints totals[Rows][Panels * kParts] = {};
  auto prefetch_block = span.prefetcher;  // a copy can stay in registers
#pragma GCC unroll 1
  for (int index = 0; index < kSpan; ++index, block.codes += kCacheLine) {
    prefetch_block();
    if constexpr (has_halves(Kind)) {
      add_quads<0, kQuads / 2>(span, block, apart, inputs, index, totals);
      add_quads<kQuads / 2, kQuads>(span, block, apart, inputs, index, totals);
    } else {
      add_quads<0, kQuads>(span, block, apart, inputs, index, totals);
    }
  }
  span.prefetcher.resume_from(prefetch_block);
  Scales<Kind> scales[] = {Scales<Kind>(span.first),
                           Scales<Kind>(further<Kind>(span.first, (Panels - 1) * span.apart))};
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
    Vector next[Panels];
    for (int p = 0; p < Panels; ++p)
      next[p] =
          scales[p].add_span(sums[p * kRowsPerSweep + row], totals[row] + p * kParts, inputs[row], span.factors[p]);
    for (int p = 0; p < Panels; ++p) sums[p * kRowsPerSweep + row] = next[p];
  }
}

// Each span serves every row before the next is touched.
template <Format Kind, int Panels, class Block>
void sweep_spans(const Product& product, int panel, int first, int count, Vector* sums) {
  constexpr bool kUnpacks = std::is_same_v<Block, UnpackedBlock>;
  constexpr int kLeastRows = kUnpacks ? (kIntegerTile + 1) / 2 : 1;  // that one of several tiles can have
  auto* inputs = reinterpret_cast<const SpanInput*>(product.rows.blocks) + first;
  int tiles = ceil_div(count, kIntegerTile), rows = ceil_div(count, tiles), taller = count - (rows - 1) * tiles;
  decltype(&span_tile<Kind, Panels, kLeastRows, Block>) tall, low;
  with_count<kIntegerTile>(rows, [&](auto size) {
    tall = span_tile<Kind, Panels, most(size.value, kLeastRows), Block>;
    low = span_tile<Kind, Panels, most(size.value - 1, kLeastRows), Block>;
  });
  size_t apart = first_block(product.weights, 1) * kCacheLine;
  Span<Kind, Panels> span(integer_block(product.weights, first_block(product.weights, panel)), apart, tiles);
  for (int start = 0; start < product.weights.inputs; start += kSpan * kBlock, inputs += product.rows.count) {
    auto each_tile = [&](const Block& block) {
      for (int tile = 0, row = 0; tile < tiles; row += rows - (tile++ >= taller))
        (tile < taller ? tall : low)(span, block, inputs + row, sums + row);
    };
    for (int p = 0; p < Panels; ++p) expand_factors<Kind>(further<Kind>(span.first, p * apart), span.factors[p]);
    if constexpr (kUnpacks) {
      alignas(kCacheLine) uint8_t bytes[Panels * Block::kSpanBytes];
      for (int p = 0; p < Panels; ++p)
        unpack<Kind>(further<Kind>(span.first, p * apart), bytes + p * Block::kSpanBytes);
      each_tile({bytes});
    } else {
      each_tile(span.first);
    }
    span.first = further<Kind>(span.first, kSpan * kCacheLine);
  }
}

template <Format Kind, int Panels>
void span_panels(const Product& product, int panel, int first, int count, Vector* sums) {
  if constexpr (Panels == kMostPanels && tiles_to_unpack(Kind))
    if (ceil_div(count, kIntegerTile) >= tiles_to_unpack(Kind))
      return sweep_spans<Kind, Panels, UnpackedBlock>(product, panel, first, count, sums);
  sweep_spans<Kind, Panels, IntegerBlock>(product, panel, first, count, sums);
}

}  // namespace forerun::FORERUN_ISA
