// Registers and integer dot products for NEON with the dot-product extension.
#pragma once

#include <arm_neon.h>

#include "weights/formats.h"

namespace forerun::FORERUN_ISA {

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr int kWidth = 4;
constexpr int kTile = 5;
constexpr bool kSumsFitRegisters = false;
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

// Each lane takes the value of lane ^ Distance.
template <int Distance>
inline Floats swapped(Floats value) {
  return Distance == 1 ? vrev64q_f32(value) : vextq_f32(value, value, 2);
}

inline void narrow(const int32_t* values, int8_t* bytes) {
  for (int i = 0; i < kBlock; i += 8)
    vst1_s8(bytes + i, vmovn_s16(vcombine_s16(vmovn_s32(vld1q_s32(values + i)), vmovn_s32(vld1q_s32(values + i + 4)))));
}

// The instruction takes signed bytes, so codes of 8 bits lose their zero as they are loaded.
inline int32_t offset_for(Format format, uint32_t first_sum, uint32_t second_sum) {
  return code_bits(format) == 8 ? 0 : -code_zero(format) * (first_sum + second_sum);
}

template <Format Kind, int Quad>
[[gnu::always_inline]] inline int8x16_t codes_of(const IntegerBlock& block, int part) {
  auto line = [&](int plane) { return vld1q_u8(block.codes + plane * block.plane + part * sizeof(Ints)); };
  if constexpr (code_bits(Kind) == 8) {
    return vreinterpretq_s8_u8(veorq_u8(line(Quad), vdupq_n_u8(0x80)));
  } else {
    uint8x16_t codes = Quad < 4 ? vandq_u8(line(Quad % 4), vdupq_n_u8(0x0F)) : vshrq_n_u8(line(Quad % 4), 4);
    if constexpr (code_bits(Kind) > 4)
      codes = vbslq_u8(vdupq_n_u8(high_mask(Kind) << 4),
                       vshlq_u8(line(high_plane(Kind, Quad)), vdupq_n_s8(4 - high_shift(Kind, Quad))), codes);
    return vreinterpretq_s8_u8(codes);
  }
}

template <Format Kind, int Quad, int End, int Rows, class Input>
[[gnu::always_inline]] inline void dot_from(const IntegerBlock& block, const Input* inputs, int index,
                                            int8x16_t (&values)[Rows], Ints (&sums)[Rows][kParts]) {
  if (Quad % 4 == 0) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) values[row] = vld1q_s8(inputs[row].values + index * kBlock + Quad * 4);
  }
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) {
    int8x16_t codes = codes_of<Kind, Quad>(block, part);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
      sums[row][part] = vdotq_laneq_s32(sums[row][part], codes, values[row], Quad % 4);
  }
  asm volatile("" ::: "memory");  // load codes when they are needed: there is no register to keep them in
  if constexpr (Quad + 1 < End) dot_from<Kind, Quad + 1, End>(block, inputs, index, values, sums);
}

template <Format Kind, int First, int End, int Rows, class Input>
[[gnu::always_inline]] inline void dot(const IntegerBlock& block, const Input* inputs, int index,
                                       Ints (&sums)[Rows][kParts]) {
  auto offset = [&](int row) { return code_zero(Kind) ? inputs[row].offsets[2 * index + (First > 0)] : 0; };
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row)
    for (Ints& sum : sums[row]) sum = vdupq_n_s32(offset(row));
  int8x16_t values[Rows];
  dot_from<Kind, First, End>(block, inputs, index, values, sums);
}

inline Ints add_scaled(Ints total, Ints sums, Ints factors) { return vmlaq_s32(total, sums, factors); }

template <Format Kind>
[[gnu::always_inline]] inline void expand_factors(const IntegerBlock& block, Ints (&factors)[kFactors][kParts]) {
  for (int part = 0; part < kParts; ++part) {
    auto stored = [&](int line) { return vld1q_u8(block.factors + line * kCacheLine + part * sizeof(Ints)); };
    auto line = [&](int line) {
      if (has_halves(Kind)) return stored(line);
      if (line < 3) return vandq_u8(stored(line), vdupq_n_u8(0x3F));
      return vshrq_n_u8(vsriq_n_u8(stored(2), vsriq_n_u8(stored(1), stored(0), 2), 2), 2);
    };
#pragma GCC unroll 16
    for (int i = 0; i < kFactors; ++i)
      factors[i][part] = vshrq_n_s32(vshlq_s32(vreinterpretq_s32_u8(line(i / 4)), vdupq_n_s32(24 - i % 4 * 8)), 24);
  }
}

inline Ints weighted_sums(const Ints (&factors)[kFactors][kParts], int part, const int16_t* sums) {
  Ints total = vdupq_n_s32(0);
#pragma GCC unroll 8
  for (int i = 0; i < kSpan; ++i) total = vmlaq_n_s32(total, factors[kSpan + i][part], sums[i]);
  return total;
}

}  // namespace forerun::FORERUN_ISA
