// Products of several rows with Arm's i8mm. Everything else is left to the NEON kernels, which encode the rows.
//
// One instruction takes eight inputs, of two rows and of two outputs. A panel's codes must be paired for that, which
// is done a span at a time, for all the rows.
#include "kernels/epilogue.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun {
namespace neon {
extern const Kernels kernels;
}

namespace i8mm {
namespace {

constexpr int kLeastRows = 4;  // fewer do not repay the pairing
constexpr int kEights = kBlock / 8, kPairs = kPanel / 2;

// Levels, that is codes less their zero. Pair 2 * part + i has that part's outputs i and i + 2, and so have the first
// two lanes of its sums, for one row, and the last two, for the next.
using PairedBlock = int8x16_t[kEights][kPairs];

template <Format Kind, int Eight = 0>
[[gnu::always_inline]] inline void pair_up(const IntegerBlock& block, int part, PairedBlock& out) {
  int8x16_t quads[2] = {codes_of<Kind, 2 * Eight>(block, part), codes_of<Kind, 2 * Eight + 1>(block, part)};
  auto levels = [&](int i) {
    return vreinterpretq_s32_s8(
        loads_levels(Kind) ? quads[i] : vsubq_s8(quads[i], vdupq_n_s8(static_cast<int8_t>(code_zero(Kind)))));
  };
  Ints even = vtrn1q_s32(levels(0), levels(1)), odd = vtrn2q_s32(levels(0), levels(1));
  if constexpr (Eight + 1 < kEights) pair_up<Kind, Eight + 1>(block, part, out);
  out[Eight][2 * part] = vreinterpretq_s8_s32(even), out[Eight][2 * part + 1] = vreinterpretq_s8_s32(odd);
}

template <Format Kind>
void pair_up(IntegerBlock block, int blocks, PairedBlock* out) {
  Prefetcher<Kind> prefetch_block(block, plane_ahead(Kind), 1);
  for (int index = 0; index < blocks; ++index, block.codes += kCacheLine) {
    prefetch_block();
    for (int part = 0; part < kParts; ++part) pair_up<Kind>(block, part, out[index]);
  }
}

// An odd row at the end is paired with itself.
constexpr int partner_of(int row, int rows) { return least(row + 1, rows - 1); }

template <int First, int End, int Rows, class Input, int Twos = ceil_div(Rows, 2)>
[[gnu::always_inline]] inline void paired_dot(const PairedBlock& levels, const Input* inputs, int index,
                                              Ints (&sums)[Twos][kPairs]) {
#pragma GCC unroll 4
  for (int eight = First; eight < End; ++eight) {
    auto values = [&](int row) { return vld1_s8(inputs[row].values + index * kBlock + eight * 8); };
    int8x16_t rows[Twos];
    for (int two = 0; two < Twos; ++two) rows[two] = vcombine_s8(values(2 * two), values(partner_of(2 * two, Rows)));
#pragma GCC unroll 16
    for (int i = 0; i < Twos * kPairs; ++i) {
      Ints& sum = sums[i % Twos][i / Twos];
      sum = vmmlaq_s32(eight > First ? sum : vdupq_n_s32(0), rows[i % Twos], levels[eight][i / Twos]);
    }
    asm volatile("" ::: "memory");  // load levels when they are needed: there is no register to keep them in
  }
}

// Calls body(row, its sums).
template <int Rows, int Twos, class Body>
[[gnu::always_inline]] inline void for_rows(const Ints (&paired)[Twos][kPairs], Body body) {
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    Ints sums[kParts];
#pragma GCC unroll 4
    for (int part = 0; part < kParts; ++part) {
      Ints even = paired[row / 2][2 * part], odd = paired[row / 2][2 * part + 1];
      sums[part] = row % 2 ? vzip2q_s32(even, odd) : vzip1q_s32(even, odd);
    }
    body(row, sums);
  }
}

template <Format Kind, int Rows>
[[gnu::noinline]] void block_tile(IntegerBlock block, const PairedBlock* levels, int blocks, const ByteInput* inputs,
                                  int stride, Vector* sums) {
  for (int index = 0; index < blocks; ++index, inputs += stride, block.scales += scale_count(Kind)) {
    Ints dots[ceil_div(Rows, 2)][kPairs];
    paired_dot<0, kEights, Rows>(levels[index], inputs, 0, dots);
    Scales<Kind> scales(block);
    for_rows<Rows>(dots, [&](int row, auto& own) { sums[row] = scales.add_block(sums[row], own, inputs[row]); });
  }
}

struct PairedSpan {
  PairedBlock levels[kSpan];
  Ints factors[kFactors][kParts], paired_factors[2 * kSpan][kPairs];
};

template <Format Kind, int Rows>
[[gnu::noinline]] void span_tile(const IntegerBlock& block, const PairedSpan& span, const SpanInput* inputs,
                                 Vector* sums) {
  constexpr int kTwos = ceil_div(Rows, 2), kPieces = has_halves(Kind) ? 2 : 1;
  Ints totals[kTwos][kPairs] = {}, dots[kTwos][kPairs];
  auto add = [&](const Ints* factors) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int i = 0; i < kTwos * kPairs; ++i)
      totals[i % kTwos][i / kTwos] =
          add_block<Kind>(totals[i % kTwos][i / kTwos], dots[i % kTwos][i / kTwos], factors[i / kTwos]);
  };
#pragma GCC unroll 1
  for (int index = 0; index < kSpan; ++index) {
    paired_dot<0, kEights / kPieces, Rows>(span.levels[index], inputs, index, dots);
    add(span.paired_factors[kPieces * index]);
    if constexpr (has_halves(Kind)) {
      paired_dot<kEights / 2, kEights, Rows>(span.levels[index], inputs, index, dots);
      add(span.paired_factors[2 * index + 1]);
    }
  }
  Scales<Kind> scales(block);
  for_rows<Rows>(totals,
                 [&](int row, auto& own) { sums[row] = scales.add_span(sums[row], own, inputs[row], span.factors); });
}

template <Format Kind>
void paired_panel(const Product& product, int panel, int first, int count, Vector* sums) {
  auto for_tiles = [&](auto body) {
    for (int row = 0; row < count; row += 4) with_count<4>(count - row, [&](auto rows) { body(row, rows); });
  };
  size_t start = first_block(product.weights, panel), stride = product.rows.count;
  PairedSpan span;
  for (int done = 0, all = ceil_div(product.weights.inputs, kBlock); done < all; done += kSpan) {
    IntegerBlock block = integer_block(product.weights, start + done);
    int blocks = least(kSpan, all - done);
    pair_up<Kind>(block, blocks, span.levels);
    if constexpr (has_spans(Kind)) {
      expand_factors<Kind>(block, span.factors);
      for (int i = 0; i < scale_factors(Kind); ++i)
        for (int part = 0; part < kParts; ++part) {
          Ints factors = span.factors[i][part];
          span.paired_factors[i][2 * part] = vuzp1q_s32(factors, factors);
          span.paired_factors[i][2 * part + 1] = vuzp2q_s32(factors, factors);
        }
      auto* inputs = reinterpret_cast<const SpanInput*>(product.rows.blocks) + done / kSpan * stride + first;
      for_tiles([&](int row, auto rows) { span_tile<Kind, rows.value>(block, span, inputs + row, sums + row); });
    } else {
      auto* inputs = reinterpret_cast<const ByteInput*>(product.rows.blocks) + done * stride + first;
      for_tiles([&](int row, auto rows) {
        block_tile<Kind, rows.value>(block, span.levels, blocks, inputs + row, stride, sums + row);
      });
    }
  }
}

void panel_sums(const Product& product, int panel, int first, int count, Vector* sums) {
  with_integer_format(product.weights.format,
                      [&]<Format Kind>() { paired_panel<Kind>(product, panel, first, count, sums); });
}

}  // namespace

void multiply(const Product& product, int first, int end) {
  if (product.rows.count < kLeastRows || !is_integer(product.weights.format))
    return neon::kernels.multiply(product, first, end);
  fill_panels<panel_sums>(product, first, end);
}

}  // namespace i8mm
}  // namespace forerun
