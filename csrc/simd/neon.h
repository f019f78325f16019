// Registers and integer dot products for NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "formats.h"

namespace forerun::FORERUN_ISA {

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr int kWidth = 4;
constexpr int kTile = 5;
constexpr int kParts = kPanel / kWidth;

inline Floats splat_part(float value) { return vdupq_n_f32(value); }
inline Floats load_part(const float* from) { return vld1q_f32(from); }
inline Floats load_part(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
inline Floats load_part(const BFloat* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16)); }
inline void store_part(float* to, Floats value) { vst1q_f32(to, value); }
inline void store_part(Half* to, Floats value) { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
inline void store_part(int32_t* to, Floats value) { vst1q_s32(to, vcvtnq_s32_f32(value)); }
inline Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
inline Floats subtract(Floats a, Floats b) { return vsubq_f32(a, b); }
inline Floats times(Floats a, Floats b) { return vmulq_f32(a, b); }
inline Floats divide(Floats a, Floats b) { return vdivq_f32(a, b); }
inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
inline bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
inline Floats to_floats(Ints value) { return vcvtq_f32_s32(value); }
inline Floats power_of_two(Floats whole) {
  return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtnq_s32_f32(whole), vdupq_n_s32(127)), 23));
}

// value = 256 * high + low in signed bytes: all the high ones, then all the low ones.
inline void arrange(const int32_t* values, Q8Input& input) {
  auto* bytes = reinterpret_cast<int8_t*>(input.values);
  for (int i = 0; i < kBlock; i += 8) {
    int16x8_t words = vcombine_s16(vmovn_s32(vld1q_s32(values + i)), vmovn_s32(vld1q_s32(values + i + 4)));
    vst1_s8(bytes + i, vrshrn_n_s16(words, 8));
    vst1_s8(bytes + kBlock + i, vmovn_s16(words));
  }
}

template <int Quad, int Rows, class Unpack>
[[gnu::always_inline]] inline void dot_quads(Unpack unpack, const int8x16_t (&values)[Rows],
                                             Ints (&sums)[Rows][kParts]) {
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) {
    int8x16_t weights = vreinterpretq_s8_u8(unpack(Quad, part * kWidth));
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) sums[row][part] = vdotq_laneq_s32(sums[row][part], weights, values[row], Quad);
  }
  if constexpr (Quad < 3) dot_quads<Quad + 1>(unpack, values, sums);
}

// Adds the products of 16 inputs, which start at byte `first` of each row's values.
template <int Rows, class Input, class Unpack>
[[gnu::always_inline]] inline void dot_sixteen(Unpack unpack, const Input* inputs, int first,
                                               Ints (&sums)[Rows][kParts]) {
  int8x16_t values[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) values[row] = vld1q_s8(reinterpret_cast<const int8_t*>(inputs[row].values) + first);
  dot_quads<0>(unpack, values, sums);
  asm volatile("" ::: "memory");  // reload the codes: there is no register to keep them in
}

// The codes are made signed here, so the inputs' offset is not needed.
template <int Rows>
[[gnu::always_inline]] inline void dot(const Q8Block& block, const Q8Input* inputs, Ints (&sums)[Rows][kParts]) {
#pragma GCC unroll 4
  for (int sweep = 0; sweep < 4; ++sweep) {
    if (sweep % 2 == 0) {
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row)
        for (Ints& sum : sums[row]) sum = sweep ? vshlq_n_s32(sum, 8) : vdupq_n_s32(0);
    }
    auto unpack = [&](int quad, int output) {
      return veorq_u8(vld1q_u8(block.codes[sweep % 2 * 4 + quad][output]), vdupq_n_u8(0x80));
    };
    dot_sixteen(unpack, inputs, sweep * 16, sums);
  }
}

template <int Rows>
[[gnu::always_inline]] inline void dot(const Q4Block& block, const Q4Input* inputs, Ints (&sums)[Rows][kParts]) {
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row)
    for (Ints& sum : sums[row]) sum = vdupq_n_s32(inputs[row].offset);
  auto low = [&](int quad, int output) { return vandq_u8(vld1q_u8(block.codes[quad][output]), vdupq_n_u8(0x0F)); };
  auto high = [&](int quad, int output) { return vshrq_n_u8(vld1q_u8(block.codes[quad][output]), 4); };
  dot_sixteen(low, inputs, 0, sums);
  dot_sixteen(high, inputs, 16, sums);
}

}  // namespace forerun::FORERUN_ISA
