// Turning rows of floats into a product's inputs.
//
// On x86 without VNNI, one instruction multiplies bytes and adds them in pairs, saturating at
// 16 bits, and a lane then sums 8 such pairs: the "half" of a block with bit 1 of the index
// clear, or set. That is exact for q8 because of two bounds, kept on every instruction set:
//   - a pair of inputs adds up to at most 128, and 255 * 128 does not saturate;
//   - a half has a norm of at most 178 in the inputs and 184 in the weights, and 178 * 184 fits.
// Codes of up to 5 bits, and half a block of 6, fit as they are.
// The bounds cost precision. The Hadamard transform wins back more, by spreading a block's outliers.
//
// In the K formats a span has one scale, and what shares a factor has a product that fits 16 bits whatever the
// weights are. That bound rarely matters: the inputs must all be about as large as the span's largest. Only the
// codes of iq4_xs are too wide for it.
#pragma once

#include "kernels/kernels.h"
#include "simd/vector.h"

namespace forerun::FORERUN_ISA {

// Rounding sixteen values adds at most 2 to these. A lone outlier becomes sixteen
// equal values, whose errors would all add up: 176 makes them exactly 44.
constexpr float kInputNorm = 176, kWeightNorm = 182;

template <int Distance>
inline Vector butterfly(Vector value) {
  static constexpr auto kSigns = [] {
    FloatInput signs{};
    for (int lane = 0; lane < kPanel; ++lane) signs.values[lane] = lane & Distance ? -1 : 1;
    return signs;
  }();
  return fma(value, load(kSigns.values), partner<Distance>(value));
}

// The Hadamard transform of a block. Applied twice, it multiplies by kBlock.
[[gnu::always_inline]] inline void transform(Vector (&block)[2]) {
  Vector sum = block[0] + block[1], difference = block[0] - block[1];
  block[0] = butterfly<1>(butterfly<2>(butterfly<4>(butterfly<8>(sum))));
  block[1] = butterfly<1>(butterfly<2>(butterfly<4>(butterfly<8>(difference))));
}

template <bool Bounded>
[[gnu::always_inline]] inline float step_for(const Vector (&block)[2]) {
  Vector peak = max(max(abs(block[0]), abs(block[1])), splat(1e-15f));
  if (!Bounded) return max_of(peak) * (1.f / 127);
  peak = max(peak, max(abs(sum_across<1>(block[0])), abs(sum_across<1>(block[1])))) * splat(1.f / 127);
  Vector squares = sum_across<8, 4, 1>(fma(block[0], block[0], block[1] * block[1]));
  return __builtin_sqrtf(max_of(max(peak * peak, squares * splat(1 / (kInputNorm * kInputNorm)))));
}

[[gnu::always_inline]] inline void load_block(const float* in, const float* gain, int index, Vector (&block)[2]) {
  for (int half = 0, at = index * kBlock; half < 2; ++half, at += kPanel)
    block[half] = gain ? load(in + at) * load(gain + at) : load(in + at);
}

// In stages over several blocks: one block's work is a long chain that would leave the CPU idle.
template <bool Bounded>
void encode_bytes(const float* in, const float* gain, Format format, int first, int end, ByteInput* inputs,
                  size_t stride) {
  constexpr int kAtOnce = 16;
  Vector blocks[kAtOnce][2];
  float steps[kAtOnce];
  for (; first < end; first += kAtOnce) {
    int count = least(kAtOnce, end - first);
    for (int i = 0; i < count; ++i) {
      load_block(in, gain, first + i, blocks[i]);
      if (Bounded) transform(blocks[i]);
    }
    for (int i = 0; i < count; ++i) steps[i] = step_for<Bounded>(blocks[i]);
    for (int i = 0; i < count; ++i) {
      Vector inverse = splat(1 / steps[i]);
      Vector low = round(blocks[i][0] * inverse), high = round(blocks[i][1] * inverse);
      int32_t values[kBlock], sums[kPanel];
      store(values, low);
      store(values + kPanel, high);
      store(sums, sum_across<8, 4, 1>(low + high));
      ByteInput& input = inputs[(first + i) * stride];
      narrow(values, input.values);
      input.offsets[0] = offset_for(format, sums[0], sums[2]);
      input.scale = Bounded ? steps[i] / kBlock : steps[i];
      input.sum = sums[0] + sums[2];
    }
  }
}

inline float span_step(const Vector (&blocks)[kSpan][2], Format format) {
  Vector peak = splat(1e-15f), mass = splat(0);
  for (auto& [low, high] : blocks) {
    peak = max(peak, max(abs(low), abs(high)));
    if (has_halves(format))  // its levels have both signs
      mass = max(mass, max(sum_across<8, 4, 2, 1>(abs(low)), sum_across<8, 4, 2, 1>(abs(high))));
    else  // the larger of the positive inputs' sum and the negative ones'
      mass = max(
          mass, (sum_across<8, 4, 2, 1>(abs(low) + abs(high)) + abs(sum_across<8, 4, 2, 1>(low + high))) * splat(0.5f));
  }
  if (has_wide_codes(format)) return max_of(peak) * (1.f / 127);
  int largest_level = code_zero(format) ? code_zero(format) : (1 << code_bits(format)) - 1;
  float most_mass = 32767 / largest_level - kBlock / 2 - 1;  // rounding adds up to a half to each
  return most(max_of(peak) * (1.f / 127), first_lane(mass) / most_mass);
}

inline void encode_span(const float* in, const float* gain, Format format, int first, SpanInput& input) {
  Vector blocks[kSpan][2];
  for (int i = 0; i < kSpan; ++i) load_block(in, gain, first + i, blocks[i]);
  input.scale = span_step(blocks, format);
  Vector inverse = splat(1 / input.scale);
  for (int i = 0; i < kSpan; ++i) {
    Vector halves[2] = {round(blocks[i][0] * inverse), round(blocks[i][1] * inverse)};
    int32_t values[kBlock], sums[kPanel];
    for (int half = 0; half < 2; ++half) store(values + half * kPanel, halves[half]);
    narrow(values, input.values + i * kBlock);
    for (int half = 0; half <= has_halves(format); ++half) {
      store(sums, sum_across<8, 4, 1>(has_halves(format) ? halves[half] : halves[0] + halves[1]));
      if (has_minimum(format))
        input.sums[has_halves(format) ? 2 * i + half : i] = sums[0] + sums[2];
      else
        input.offsets[2 * i + half] = offset_for(format, sums[0], sums[2]);
    }
  }
}

inline void encode(const float* in, const float* gain, Format format, int first, int end, const EncodedRows& rows,
                   int row) {
  if (has_spans(format)) {
    for (auto* inputs = reinterpret_cast<SpanInput*>(rows.blocks) + row; first < end; first += kSpan)
      encode_span(in, gain, format, first, inputs[size_t(first / kSpan) * rows.count]);
    return;
  }
  if (is_integer(format)) {
    auto* inputs = reinterpret_cast<ByteInput*>(rows.blocks) + row;
    return (format == Format::q8 ? encode_bytes<true> : encode_bytes<false>)(in, gain, format, first, end, inputs,
                                                                             rows.count);
  }
  for (int index = first; index < end; ++index) {
    Vector block[2];
    load_block(in, gain, index, block);
    float* out = reinterpret_cast<FloatInput*>(rows.blocks)[size_t(index) * rows.count + row].values;
    store(out, block[0]);
    store(out + kPanel, block[1]);
  }
}

}  // namespace forerun::FORERUN_ISA
