// Register tiles: several rows meet each loaded weight, key or value.
#pragma once

#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// The bytes that are prefetched in each plane of an integer format.
constexpr ptrdiff_t plane_ahead(Format format) { return 128 / most(code_bits(format), 4) * kCacheLine; }

constexpr int kRowsPerSweep = 120;                 // their sums stay in the first-level cache
constexpr int kIntegerTile = kTile / kMostPanels;  // rows

// Is called once for each block. Where several tiles go over the same blocks, only one call in so many prefetches, so
// that memory streams at an even pace. Two panels follow each other in memory, and are fetched as one stream.
template <Format Kind, int Panels = 1>
class Prefetcher {
 public:
  Prefetcher(const IntegerBlock& first, ptrdiff_t ahead, int tiles) : first_(first), ahead_(ahead), tiles_(tiles) {}

  [[gnu::always_inline]] void operator()() {
    constexpr int kPlanes = code_bits(Kind);
    if (--wait_ > 0) return;
    wait_ = tiles_;
    prefetch(first_.factors, ahead_ * scaling_bytes(Kind) / (blocks_per_scale(Kind) * kCacheLine));
#pragma GCC unroll 2
    for (int panel = 0; panel < Panels; ++panel, ahead_ += kCacheLine) {
#pragma GCC unroll 8
      for (int plane = 0; plane < kPlanes; ++plane) prefetch(first_.codes + plane * first_.plane, ahead_);
      if (panel > 0 && scaling_bytes(Kind) > blocks_per_scale(Kind) * kCacheLine / Panels)
        prefetch(first_.factors, ahead_ * scaling_bytes(Kind) / (blocks_per_scale(Kind) * kCacheLine));
    }
  }

  void resume_from(const Prefetcher& copy) { ahead_ = copy.ahead_, wait_ = copy.wait_; }

 private:
  IntegerBlock first_;
  size_t ahead_;
  int tiles_, wait_ = 0;
};

// The block whose codes lie so many bytes further. In the K formats those are whole spans.
template <Format Kind>
[[gnu::always_inline]] inline IntegerBlock further(const IntegerBlock& block, size_t bytes) {
  size_t scaling = bytes / (blocks_per_scale(Kind) * kCacheLine) * scaling_bytes(Kind);
  return {block.codes + bytes, block.plane, block.factors + scaling, block.scales + scaling / sizeof(Half)};
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<count>) for a count from 1 to Most.
template <int Most, class Body>
[[gnu::always_inline]] inline void with_count(int count, Body body) {
  if constexpr (Most > 1)
    if (count < Most) return with_count<Most - 1>(count, body);
  body(Count<Most>{});
}

// Calls body<format>().
template <Format Kind = Format::q8, class Body>
[[gnu::always_inline]] inline void with_integer_format(Format format, Body body) {
  if constexpr (Kind < kLastFormat)
    if (format > Kind) return with_integer_format<Format{static_cast<int>(Kind) + 1}>(format, body);
  body.template operator()<Kind>();
}

// out[row][16 columns...] += sum over k, in order, of left[row][k] * right[column][k][16].
template <class T>
struct FloatProduct {
  const float* left;
  size_t left_stride;
  const T* right;
  size_t k_stride, column_stride;
  int depth;
  float* out;
  size_t out_stride;
  ptrdiff_t ahead;  // bytes from `right` to what is read next
};

template <int Rows, int Columns, class T>
inline void float_tile(const FloatProduct<T>& product, int first_row, int first_column) {
  const float* left = product.left + first_row * product.left_stride;
  const T* right = product.right + first_column * product.column_stride;
  float* out = product.out + first_row * product.out_stride + first_column * kPanel;
  Vector sums[Rows][Columns];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Columns; ++i)
    sums[i / Columns][i % Columns] = load(out + i / Columns * product.out_stride + i % Columns * kPanel);
  for (int k = 0; k < product.depth; ++k, right += product.k_stride) {
    Vector values[Columns];
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column) {
      prefetch(right + column * product.column_stride, product.ahead);
      values[column] = load(right + column * product.column_stride);
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      Vector factor = splat(left[row * product.left_stride + k]);
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column)
        sums[row][column] = fma(factor, values[column], sums[row][column]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Columns; ++i)
    store(out + i / Columns * product.out_stride + i % Columns * kPanel, sums[i / Columns][i % Columns]);
}

// A tile takes as many columns as its registers hold: they hide the sums' latency, and share each broadcast.
template <class T>
void multiply_floats(const FloatProduct<T>& product, int rows, int columns) {
  for (int row = 0, tiles = ceil_div(rows, kTile); tiles > 0; --tiles) {
    int count = ceil_div(rows - row, tiles);
    with_count<kTile>(count, [&](auto tile) {
      constexpr int kRows = tile.value;
      constexpr int kRoom = kWidth == kPanel ? 2 * kTile + 1 : kTile;
      constexpr int kColumns = kRows * 4 < kRoom ? 4 : kRows * 2 < kRoom ? 2 : 1;
      int column = 0;
      for (; column + kColumns <= columns; column += kColumns) float_tile<kRows, kColumns>(product, row, column);
      for (; column < columns; ++column) float_tile<kRows, 1>(product, row, column);
    });
    row += count;
  }
}

}  // namespace forerun::FORERUN_ISA
