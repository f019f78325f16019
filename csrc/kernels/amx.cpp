// Products of many rows on AMX's tiles. Everything else is left to the AVX-512 VNNI kernels, which encode the rows.
//
// A panel's codes already have the layout of a tile, [quad][output][4 inputs]. They are unpacked a span at a time,
// for all the rows. Two sets of tiles take turns, as tile registers are not renamed.
#include "simd/amx.h"

#include "kernels/epilogue.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun {
namespace avx512vnni {
extern const Kernels kernels;
}

namespace amx {
namespace {

constexpr int kQuads = kBlock / 4;
enum Tile { kSums, kOtherSums, kInputs, kOtherInputs, kCodes, kOtherCodes, kHighCodes, kOtherHighCodes };

constexpr TileShapes shapes_for(int inputs) {
  TileShapes shapes;
  for (int tile = kSums; tile <= kOtherHighCodes; ++tile) {
    shapes.rows[tile] = tile < kCodes ? kTileRows : inputs / 4;
    shapes.row_bytes[tile] = tile == kInputs || tile == kOtherInputs ? inputs : kCacheLine;
  }
  return shapes;
}

// Calls body(start, from) for tiles that cover `count` rows. The last may start among rows that are done, even
// before the first, so that it reads no further than they go: its own are those from `from` on.
template <class Body>
void for_tiles(int count, Body body) {
  for (int row = 0; row < count; row += kTileRows) {
    int start = least(row, count - kTileRows);
    body(start, row - start);
  }
}

template <int Turn>
void multiply_block(const ByteInput* inputs, const Ints* codes, Ints (*dots)[kParts]) {
  zero_tile<kSums + Turn>();
  load_tile<kInputs + Turn>(inputs->values, sizeof(ByteInput));
  load_tile<kCodes + Turn>(codes, kCacheLine);
  multiply_tiles<kSums + Turn, kInputs + Turn, kCodes + Turn, false>();
  store_tile<kSums + Turn>(dots, kCacheLine);
}

template <Format Kind>
void block_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  static constexpr TileShapes kShapes = shapes_for(kBlock);
  configure_tiles(kShapes);
  ptrdiff_t stride = product.rows.count;
  auto* inputs = reinterpret_cast<const ByteInput*>(product.rows.blocks) + first;
  size_t index = first_block(product.weights, panel), end = first_block(product.weights, panel + 1);
  for (; index < end; index += kSpan, inputs += kSpan * stride) {
    int blocks = least<size_t>(kSpan, end - index);
    Ints codes[kSpan][kQuads], dots[kSpan][kTileRows][kParts];
    for (int i = 0; i < blocks; ++i) {
      IntegerBlock block = integer_block(product.weights, index + i);
      Prefetcher<Kind>(block, plane_ahead(Kind), 1)();
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; ++quad) codes[i][quad] = codes_of<Kind>(block.codes, block.plane, quad);
    }
    IntegerBlock block = integer_block(product.weights, index);
    for_tiles(count, [&](int start, int from) {
      for (int i = 0; i < blocks; ++i)
        (i % 2 ? multiply_block<1> : multiply_block<0>)(inputs + i * stride + start, codes[i], dots[i]);
      for (int i = 0; i < blocks; ++i) {
        Scales<Kind> scales({block.codes, block.plane, block.factors, block.scales + i * scale_count(Kind)});
        for (int row = from; row < kTileRows; ++row) {
          const ByteInput& input = inputs[i * stride + start + row];
          Ints dot = MM(add_epi32)(dots[i][row][0], broadcast(input.offsets));
          sums[start + row] = scales.add_block(sums[start + row], &dot, input);
        }
      }
    });
  }
}

// A level times its factor has up to 13 bits. As two bytes, it lets a tile sum a whole span.
struct SplitWeights {
  Ints low[kSpan * kQuads], high[kSpan * kQuads];  // unsigned, and signed
};

template <Format Kind>
void split(IntegerBlock block, const Ints (&factors)[kFactors][kParts], SplitWeights& out) {
  Ints low_bytes = MM(set1_epi16)(0x00FF);
  Prefetcher<Kind> prefetch_block(block, plane_ahead(Kind), 1);
  for (int index = 0; index < kSpan; ++index, block.codes += kCacheLine) {
    prefetch_block();
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      Ints factor = widened<false>(factors[has_halves(Kind) ? 2 * index + quad / 4 : index][0], 0, 0);
      Ints codes = codes_of<Kind>(block.codes, block.plane, quad);
      Ints even = MM(maddubs_epi16)(codes, factor), odd = MM(maddubs_epi16)(codes, MM(slli_epi16)(factor, 8));
      if (code_zero(Kind)) {
        Ints zero = MM(maddubs_epi16)(MM(set1_epi8)(static_cast<char>(code_zero(Kind))), factor);
        even = MM(sub_epi16)(even, zero), odd = MM(sub_epi16)(odd, zero);
      }
      out.low[index * kQuads + quad] = MM_BITS(or)(MM_BITS (and)(low_bytes, even), MM(slli_epi16)(odd, 8));
      out.high[index * kQuads + quad] = MM_BITS(or)(MM(srli_epi16)(even, 8), MM_BITS(andnot)(low_bytes, odd));
    }
  }
}

template <int Turn>
void multiply_quarter(const SpanInput* inputs, const SplitWeights& weights, int quarter) {
  load_tile<kInputs + Turn>(inputs->values + quarter * kCacheLine, sizeof(SpanInput));
  load_tile<kCodes + Turn>(weights.low + quarter * 2 * kQuads, kCacheLine);
  multiply_tiles<kSums, kInputs + Turn, kCodes + Turn, false>();
  load_tile<kHighCodes + Turn>(weights.high + quarter * 2 * kQuads, kCacheLine);
  multiply_tiles<kOtherSums, kInputs + Turn, kHighCodes + Turn, true>();
}

template <Format Kind>
void span_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  static constexpr TileShapes kShapes = shapes_for(kCacheLine);
  configure_tiles(kShapes);
  auto* inputs = reinterpret_cast<const SpanInput*>(product.rows.blocks) + first;
  size_t index = first_block(product.weights, panel), end = first_block(product.weights, panel + 1);
  for (; index < end; index += kSpan, inputs += product.rows.count) {
    IntegerBlock block = integer_block(product.weights, index);
    Ints factors[kFactors][kParts], low[kTileRows], high[kTileRows];
    SplitWeights weights;
    expand_factors<Kind>(block, factors);
    split<Kind>(block, factors, weights);
    Scales<Kind> scales(block);
    for_tiles(count, [&](int start, int from) {
      zero_tile<kSums>(), zero_tile<kOtherSums>();
      for (int quarter = 0; quarter < 4; quarter += 2)
        multiply_quarter<0>(inputs + start, weights, quarter),
            multiply_quarter<1>(inputs + start, weights, quarter + 1);
      store_tile<kSums>(low, kCacheLine), store_tile<kOtherSums>(high, kCacheLine);
      for (int row = from; row < kTileRows; ++row) {
        Ints total = MM(add_epi32)(low[row], MM(slli_epi32)(high[row], 8));
        sums[start + row] = scales.add_span(sums[start + row], &total, inputs[start + row], factors);
      }
    });
  }
}

void panel_sums(const Product& product, int panel, int first, int count, Vector* sums) {
  with_integer_format(product.weights.format, [&]<Format Kind>() {
    if constexpr (has_spans(Kind))
      span_panel<Kind>(product, panel, first, count, sums);
    else
      block_panel<Kind>(product, panel, first, count, sums);
  });
}

}  // namespace

void multiply(const Product& product, int first, int end) {
  if (product.rows.count < kTileRows || !is_integer(product.weights.format))
    return avx512vnni::kernels.multiply(product, first, end);
  fill_panels<panel_sums>(product, first, end);
  release_tiles();  // or every switch of threads would save them
}

}  // namespace amx
}  // namespace forerun
