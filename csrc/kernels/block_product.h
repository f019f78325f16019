// The integer formats in which every block has a float scale.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

template <Format Kind, int Rows>
[[gnu::always_inline]] inline void block_tile(const IntegerBlock& block, const ByteInput* inputs, Vector* sums) {
  Ints dots[Rows][kParts];
  dot<Kind, 0, kBlock / 4>(block, inputs, 0, dots);
  Scales<Kind> scales(block);
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) sums[row] = scales.add_block(sums[row], dots[row], inputs[row]);
}

// Calls body(block, inputs) for each block of a panel.
template <Format Kind, class Body>
[[gnu::always_inline]] inline void for_blocks(const Product& product, IntegerBlock block, int first,
                                              Prefetcher<Kind>& shared, Body body) {
  auto* inputs = reinterpret_cast<const ByteInput*>(product.rows.blocks) + first;
  Prefetcher<Kind> prefetch_block = shared;  // a copy can stay in registers
  for (int blocks = ceil_div(product.weights.inputs, kBlock), stride = product.rows.count; blocks > 0; --blocks) {
    prefetch_block();
    body(block, inputs);
    block.codes += kCacheLine, block.scales += scale_count(Kind), inputs += stride;
  }
  shared = prefetch_block;
}

// All the rows, tile after tile in each block.
template <Format Kind, int LastRows>
[[gnu::noinline]] void sweep_in_memory(const Product& product, const IntegerBlock& start, int first, int rows,
                                       Vector* sums) {
  Prefetcher<Kind> prefetcher(start, kPlaneAhead, 1);
  for_blocks<Kind>(product, start, first, prefetcher,
                   [&](const IntegerBlock& block, const ByteInput* inputs) __attribute__((always_inline)) {
                     int row = 0;
                     for (; row < rows - LastRows; row += kTile)
                       block_tile<Kind, kTile>(block, inputs + row, sums + row);
                     block_tile<Kind, LastRows>(block, inputs + row, sums + row);
                   });
}

// One tile's rows, whose sums never leave their registers.
template <Format Kind, int Rows>
[[gnu::noinline]] void sweep_in_registers(const Product& product, const IntegerBlock& start, int first,
                                          Prefetcher<Kind>& prefetcher, Vector* sums) {
  Vector totals[Rows] = {};
  for_blocks<Kind>(product, start, first, prefetcher,
                   [&](const IntegerBlock& block, const ByteInput* inputs)
                       __attribute__((always_inline)) { block_tile<Kind, Rows>(block, inputs, totals); });
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) sums[row] = totals[row];
}

template <Format Kind>
void block_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  IntegerBlock start = integer_block(product.weights, first_block(product.weights, panel));
  if constexpr (kSumsFitRegisters) {
    int tiles = ceil_div(count, kTile);
    // The first tile reads the whole panel, so several tiles prefetch the next.
    Prefetcher<Kind> prefetcher(start, tiles > 1 ? first_block(product.weights, 1) * kCacheLine : kPlaneAhead, tiles);
    for (int row = 0; tiles > 0; --tiles)
      with_count(ceil_div(count - row, tiles), [&](auto rows) {
        sweep_in_registers<Kind, rows.value>(product, start, first + row, prefetcher, sums + row);
        row += rows.value;
      });
  } else {
    with_count((count - 1) % kTile + 1,
               [&](auto last) { sweep_in_memory<Kind, last.value>(product, start, first, count, sums); });
  }
}

}  // namespace forerun::FORERUN_ISA
