// The integer formats in which every block has a float scale.
#pragma once

#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

// `sums` is [row][panel]. The second panel's codes lie `apart`, and its scales so many further.
template <Format Kind, int Rows, int Panels = 1>
[[gnu::always_inline]] inline void block_tile(const IntegerBlock& block, size_t apart, size_t scales_apart,
                                              const ByteInput* inputs, Vector* sums) {
  Ints dots[Rows][Panels * kParts];
  dot<Kind, 0, kBlock / 4>(block, apart, inputs, 0, dots);
  Scales<Kind> scales[] = {Scales<Kind>(block), Scales<Kind>({nullptr, 0, nullptr, block.scales + scales_apart})};
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (int p = 0; p < Panels; ++p)
      sums[row * Panels + p] = scales[p].add_block(sums[row * Panels + p], dots[row] + p * kParts, inputs[row]);
}

// Calls body(block, inputs) for each block of a panel.
template <Format Kind, int Panels, class Body>
[[gnu::always_inline]] inline void for_blocks(const Product& product, IntegerBlock block, int first,
                                              Prefetcher<Kind, Panels>& shared, Body body) {
  auto* inputs = reinterpret_cast<const ByteInput*>(product.rows.blocks) + first;
  auto prefetch_block = shared;  // a copy can stay in registers
  for (int blocks = ceil_div(product.weights.inputs, kBlock), stride = product.rows.count; blocks > 0; --blocks) {
    prefetch_block();
    body(block, inputs);
    block.codes += kCacheLine, block.scales += scale_count(Kind), inputs += stride;
  }
  shared.resume_from(prefetch_block);
}

// All the rows, tile after tile in each block.
template <Format Kind, int LastRows>
[[gnu::noinline]] void sweep_in_memory(const Product& product, const IntegerBlock& start, int first, int rows,
                                       Vector* sums) {
  Prefetcher<Kind> prefetcher(start, plane_ahead(Kind), 1);
  for_blocks(product, start, first, prefetcher,
             [&](const IntegerBlock& block, const ByteInput* inputs) __attribute__((always_inline)) {
               int row = 0;
               for (; row < rows - LastRows; row += kTile)
                 block_tile<Kind, kTile>(block, 0, 0, inputs + row, sums + row);
               block_tile<Kind, LastRows>(block, 0, 0, inputs + row, sums + row);
             });
}

// One tile's rows, whose sums never leave their registers.
template <Format Kind, int Panels, int Rows>
[[gnu::noinline]] void sweep_in_registers(const Product& product, const IntegerBlock& start, int first,
                                          Prefetcher<Kind, Panels>& prefetcher, Vector* sums) {
  Vector totals[Rows * Panels] = {};
  size_t blocks = (Panels - 1) * first_block(product.weights, 1);
  for_blocks(product, start, first, prefetcher,
             [&](const IntegerBlock& block, const ByteInput* inputs) __attribute__((always_inline)) {
               block_tile<Kind, Rows, Panels>(block, blocks * kCacheLine, blocks * scale_count(Kind), inputs, totals);
             });
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Panels; ++i) sums[i % Panels * kRowsPerSweep + i / Panels] = totals[i];
}

template <Format Kind, int Panels>
void block_panels(const Product& product, int panel, int first, int count, Vector* sums) {
  IntegerBlock start = integer_block(product.weights, first_block(product.weights, panel));
  if constexpr (kSumsFitRegisters) {
    int tiles = ceil_div(count, kIntegerTile);
    ptrdiff_t apart = first_block(product.weights, 1) * kCacheLine;
    // The first tile reads the whole panel, so several tiles prefetch the next.
    Prefetcher<Kind, Panels> prefetcher(start, (Panels - 1) * apart + (tiles > 1 ? apart : plane_ahead(Kind)), tiles);
    for (int row = 0; tiles > 0; --tiles)
      with_count<kIntegerTile>(ceil_div(count - row, tiles), [&](auto rows) {
        sweep_in_registers<Kind, Panels, rows.value>(product, start, first + row, prefetcher, sums + row);
        row += rows.value;
      });
  } else {
    with_count<kTile>((count - 1) % kTile + 1,
                      [&](auto last) { sweep_in_memory<Kind, last.value>(product, start, first, count, sums); });
  }
}

}  // namespace forerun::FORERUN_ISA
