// Converting weights to panels, and reading one row back.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

using Columns = FloatBlock<float>;

inline Vector inverse_of(Vector scales) { return scales / fma(scales, scales, splat(1e-30f)); }

inline Vector level_of(Vector weights, Vector inverse, int half_range) {
  return round(clamp(weights * inverse, -half_range, half_range - 1));
}

// The weight of largest magnitude lands on the lowest level, which has no positive twin. Around
// that, `tries` spacings are fitted by least squares and the one with the least error wins.
inline void choose_scales(const Columns& block, int half_range, int tries, Half* scales) {
  float extremes[kPanel] = {}, best[kPanel] = {}, best_gain[kPanel] = {};
  for (auto& weights : block.values)
    for (int lane = 0; lane < kPanel; ++lane)
      extremes[lane] = __builtin_fabsf(weights[lane]) > __builtin_fabsf(extremes[lane]) ? weights[lane] : extremes[lane];
  for (int attempt = 0; attempt < tries; ++attempt) {
    Vector inverse = inverse_of(load(extremes)) * splat(-half_range + 0.2f * (attempt - tries / 2));
    Vector cross = splat(0), square = splat(1e-30f);
    for (auto& column : block.values) {
      Vector weights = load(column), levels = level_of(weights, inverse, half_range);
      Vector weighted = levels * abs(weights);  // errors in large weights hurt a model most
      cross = fma(weighted, weights, cross);
      square = fma(weighted, levels, square);
    }
    float fitted[kPanel], gain[kPanel];
    store(fitted, cross / square);
    store(gain, cross / square * cross);
    for (int lane = 0; lane < kPanel; ++lane)
      if (gain[lane] > best_gain[lane]) best_gain[lane] = gain[lane], best[lane] = fitted[lane];
  }
  store(scales, load(best));
}

template <class Block>
bool quantise(const Columns& block, int half_range, int tries, Block& out) {
  constexpr int kCodeRows = sizeof out.codes / sizeof out.codes[0];
  out = {};
  choose_scales(block, half_range, tries, out.scales);
  Vector inverse = inverse_of(load(out.scales));
  for (int input = 0; input < kBlock; ++input) {
    int32_t codes[kPanel];
    store(codes, level_of(load(block.values[input]), inverse, half_range) + splat(half_range));
    for (int lane = 0; lane < kPanel; ++lane)
      out.codes[input / 4 % kCodeRows][lane][input % 4] |= codes[lane] << (input / 4 / kCodeRows * 4);
  }
  return !any_above(abs(load(out.scales)), 65504);
}

// The float formats receive weights that were stored in them, so nothing is rounded.
inline bool pack_block(const Columns& block, Format format, uint8_t* out) {
  switch (format) {
    case Format::q8: return quantise(block, 128, 1, *reinterpret_cast<Q8Block*>(out));
    case Format::q4: return quantise(block, 8, 11, *reinterpret_cast<Q4Block*>(out));
    case Format::f32: __builtin_memcpy(out, &block, sizeof block); break;
    case Format::f16:
      for (int i = 0; i < kBlock; ++i) store(reinterpret_cast<Half*>(out) + i * kPanel, load(block.values[i]));
      break;
    case Format::bf16:
      for (int i = 0; i < kBlock * kPanel; ++i)
        reinterpret_cast<BFloat*>(out)[i].bits = __builtin_bit_cast(uint32_t, block.values[i / kPanel][i % kPanel]) >> 16;
      break;
  }
  return true;
}

inline bool pack_panel(const float* rows, int count, int inputs, Format format, uint8_t* panel) {
  for (int start = 0; start < inputs; start += kBlock, panel += block_bytes(format)) {
    Columns block = {};
    for (int lane = 0; lane < count; ++lane)
      for (int i = 0; i < least(kBlock, inputs - start); ++i) block.values[i][lane] = rows[size_t(lane) * inputs + start + i];
    Vector poison = splat(0);  // zero times a weight is zero only if the weight is finite
    for (auto& column : block.values) poison = poison + load(column) * splat(0);
    if (sum_of(poison) != 0 || !pack_block(block, format, panel)) return false;
  }
  return true;
}

template <class T>
float lane_of(const T* values, int lane) {
  float lanes[kPanel];
  store(lanes, load(values));
  return lanes[lane];
}

template <class T>
void unpack_block(const FloatBlock<T>& block, int lane, float* out) {
  for (int i = 0; i < kBlock; ++i) out[i] = lane_of(block.values[i], lane);
}

template <class Block>
void unpack_block(const Block& block, int lane, float* out) {
  float scale = lane_of(block.scales, lane);
  for (int i = 0; i < kBlock; ++i) out[i] = scale * level(block, lane, i);
}

template <class Block>
void unpack_row_as(const Matrix& matrix, int row, float* out) {
  size_t blocks = ceil_div(matrix.inputs, kBlock);
  const Block* panel = reinterpret_cast<const Block*>(matrix.data) + row / kPanel * blocks;
  for (size_t block = 0; block < blocks; ++block) unpack_block(panel[block], row % kPanel, out + block * kBlock);
}

inline void unpack_row(const Matrix& matrix, int row, float* out) {
  switch (matrix.format) {
    case Format::f32: return unpack_row_as<FloatBlock<float>>(matrix, row, out);
    case Format::f16: return unpack_row_as<FloatBlock<Half>>(matrix, row, out);
    case Format::bf16: return unpack_row_as<FloatBlock<BFloat>>(matrix, row, out);
    case Format::q8: return unpack_row_as<Q8Block>(matrix, row, out);
    case Format::q4: return unpack_row_as<Q4Block>(matrix, row, out);
  }
}

}  // namespace forerun::FORERUN_ISA
