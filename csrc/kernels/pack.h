// Converting weights to panels, and reading one row back.
#pragma once

#include "kernels/encode.h"
#include "kernels/kernels.h"
#include "kernels/scales.h"
#include "kernels/tile.h"

namespace forerun::FORERUN_ISA {

using Columns = FloatBlock<float>;

inline Vector inverse_of(Vector scales) { return scales / fma(scales, scales, splat(1e-30f)); }

inline Vector level_of(Vector weights, Vector inverse, int zero) {
  return round(clamp(weights * inverse, -zero, zero - 1));
}

// The transform of encode.h, for sixteen outputs at once.
inline void transform(Columns& block) {
  for (int distance = kBlock / 2; distance > 0; distance /= 2)
    for (int i = 0; i < kBlock; ++i) {
      if (i & distance) continue;
      Vector a = load(block.values[i]), b = load(block.values[i + distance]);
      store(block.values[i], a + b);
      store(block.values[i + distance], a - b);
    }
}

// The finest scales that keep the bounds of encode.h.
inline Vector q8_scales(const Columns& block) {
  Vector peak = splat(0), squares[2] = {splat(0), splat(0)};
  for (int i = 0; i < kBlock; ++i) {
    Vector weights = load(block.values[i]);
    peak = max(peak, abs(weights));
    squares[i / 2 % 2] = fma(weights, weights, squares[i / 2 % 2]);
  }
  float norms[kPanel];
  store(norms, max(squares[0], squares[1]));
  for (float& norm : norms) norm = __builtin_sqrtf(norm);
  return max(peak / splat(127), load(norms) / splat(kWeightNorm));
}

// The weight of largest magnitude lands near -8, which has no positive twin. Several
// spacings around that are fitted by least squares, and the one with the least error wins.
inline Vector q4_scales(const Columns& block) {
  float extremes[kPanel] = {}, best[kPanel] = {}, best_gain[kPanel] = {};
  for (auto& weights : block.values)
    for (int lane = 0; lane < kPanel; ++lane)
      extremes[lane] =
          __builtin_fabsf(weights[lane]) > __builtin_fabsf(extremes[lane]) ? weights[lane] : extremes[lane];
  for (int attempt = -5; attempt <= 5; ++attempt) {
    Vector inverse = inverse_of(load(extremes)) * splat(-8 + 0.2f * attempt);
    Vector cross = splat(0), square = splat(1e-30f);
    for (auto& column : block.values) {
      Vector weights = load(column), levels = level_of(weights, inverse, 8);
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
  return load(best);
}

template <Format Kind>
bool quantise(Columns& block, const IntegerBlock& out) {
  if (Kind == Format::q8) transform(block);
  Vector scales = Kind == Format::q8 ? q8_scales(block) : q4_scales(block);
  Vector inverse = inverse_of(scales), cross = splat(0), square = splat(1e-30f);
  uint32_t lines[code_bits(Kind)][kPanel] = {};  // little-endian, like every CPU that this runs on
  for (int input = 0; input < kBlock; ++input) {
    int32_t codes[kPanel];
    Vector weights = load(block.values[input]), levels = level_of(weights, inverse, code_zero(Kind));
    Vector weighted = Kind == Format::q8 ? levels : levels * abs(weights);
    cross = fma(weighted, weights, cross);
    square = fma(weighted, levels, square);
    store(codes, levels + splat(code_zero(Kind)));
    int shift = input % 4 * 8 + input / 4 / code_bits(Kind) * 4;
    for (int lane = 0; lane < kPanel; ++lane)
      lines[input / 4 % code_bits(Kind)][lane] |= uint32_t(codes[lane]) << shift;
  }
  for (int plane = 0; plane < code_bits(Kind); ++plane)
    __builtin_memcpy(out.codes + plane * out.plane, lines[plane], kCacheLine);
  store(out.scales, cross / square);  // the best fit to the codes as they are
  return !any_above(abs(load(out.scales)), 65504);
}

template <class T>
FloatBlock<T>& float_block(const Matrix& matrix, size_t index) {
  return reinterpret_cast<FloatBlock<T>*>(matrix.data)[index];
}

// The float formats receive weights that were stored in them, so nothing is rounded.
inline bool pack_block(Columns& block, const Matrix& matrix, size_t index) {
  switch (matrix.format) {
    case Format::q8: return quantise<Format::q8>(block, integer_block(matrix, index));
    case Format::q4: return quantise<Format::q4>(block, integer_block(matrix, index));
    case Format::f32: float_block<float>(matrix, index) = block; break;
    case Format::f16:
      for (int i = 0; i < kBlock; ++i) store(float_block<Half>(matrix, index).values[i], load(block.values[i]));
      break;
    case Format::bf16:
      for (int i = 0; i < kBlock; ++i)
        for (int lane = 0; lane < kPanel; ++lane)
          float_block<BFloat>(matrix, index).values[i][lane].bits =
              __builtin_bit_cast(uint32_t, block.values[i][lane]) >> 16;
      break;
    default: return false;  // GGUF's formats are only ever repacked
  }
  return true;
}

inline bool pack_panel(const FloatRows& rows, const Matrix& matrix, int panel) {
  size_t index = first_block(matrix, panel);
  int lanes = least(kPanel, matrix.outputs - panel * kPanel);
  for (int start = 0; start < matrix.inputs; start += kBlock, ++index) {
    Columns block = {};
    for (int i = 0; i < least(kBlock, matrix.inputs - start); ++i) {
      const float* column = rows.data + (start + i) * rows.input_stride;
      if (rows.row_stride == 1 && lanes == kPanel)
        store(block.values[i], load(column));
      else
        for (int lane = 0; lane < lanes; ++lane) block.values[i][lane] = column[lane * rows.row_stride];
    }
    // No scale could hold a larger weight, and its square might overflow on the way to finding that out.
    float limit = is_integer(matrix.format) ? 1e7f : kInfinity;
    int ok = 1;
    for (auto& column : block.values)
      for (float weight : column) ok &= __builtin_fabsf(weight) < limit;
    if (!ok || !pack_block(block, matrix, index)) return false;
  }
  return true;
}

inline float lane_of(Vector values, int lane) {
  float lanes[kPanel];
  store(lanes, values);
  return lanes[lane];
}

template <Format Kind>
void unpack_integers(const Matrix& matrix, size_t index, int lane, float* out) {
  IntegerBlock block = integer_block(matrix, index);
  float unit = lane_of(scales_of(Kind, block), lane);
  float offset = has_minimum(Kind) ? lane_of(load(block.scales + kPanel), lane) : 0;
  for (int half = 0; half < 2; ++half) {
    int which = has_halves(Kind) ? index % kSpan * 2 + half : index % kSpan;
    float scale = has_spans(Kind) ? unit * factor(Kind, block, lane, which) : unit, minimum = 0;
    if (has_minimum(Kind))
      minimum = has_spans(Kind) ? -offset * factor(Kind, block, lane, scale_factors(Kind) + which)
                                : offset + scale * code_zero(Kind);
    for (int i = half * kPanel; i < (half + 1) * kPanel; ++i) out[i] = scale * level(Kind, block, lane, i) + minimum;
  }
  if (Kind != Format::q8) return;
  Vector halves[2] = {load(out), load(out + kPanel)};
  transform(halves);
  for (int half = 0; half < 2; ++half) store(out + half * kPanel, halves[half] * splat(1.f / kBlock));
}

inline void unpack_block(const Matrix& matrix, size_t index, int lane, float* out) {
  auto copy = [&](const auto& block) {
    for (int i = 0; i < kBlock; ++i) out[i] = lane_of(load(block.values[i]), lane);
  };
  if (matrix.format == Format::f32) return copy(float_block<float>(matrix, index));
  if (matrix.format == Format::f16) return copy(float_block<Half>(matrix, index));
  if (matrix.format == Format::bf16) return copy(float_block<BFloat>(matrix, index));
  with_integer_format(matrix.format, [&]<Format Kind>() { unpack_integers<Kind>(matrix, index, lane, out); });
}

inline void unpack_row(const Matrix& matrix, int row, float* out) {
  for (int block = 0; block < ceil_div(matrix.inputs, kBlock); ++block)
    unpack_block(matrix, first_block(matrix, row / kPanel) + block, row % kPanel, out + block * kBlock);
}

}  // namespace forerun::FORERUN_ISA
