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
constexpr int kMostPanels = 1;
constexpr int tiles_to_unpack(Format) { return 0; }
constexpr int kParts = kPanel / kWidth;

inline Floats splat_part(float value) { return vdupq_n_f32(value); }
inline Floats load_part(const float* from) { return vld1q_f32(from); }
inline Floats load_part(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
inline Floats load_part(const BFloat* from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16)); }
inline Floats load_part(const Power* from) {
  uint32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return vreinterpretq_f32_u32(vshlq_n_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))), 23));
}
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
constexpr bool loads_levels(Format format) { return code_bits(format) == 8 || has_table(format); }

inline int32_t offset_for(Format format, uint32_t first_sum, uint32_t second_sum) {
  return loads_levels(format) ? 0 : -code_zero(format) * (first_sum + second_sum);
}

// Without this clang puts off the products until all the codes are loaded, and spills those to the stack.
inline Ints pinned(Ints value) {
#ifdef __clang__
  asm volatile("" : "+w"(value));
#endif
  return value;
}

template <Format Kind, int Quad>
[[gnu::always_inline]] inline int8x16_t codes_of(const IntegerBlock& block, int part) {
  auto line = [&](int plane) { return vld1q_u8(block.codes + plane * block.plane + part * sizeof(Ints)); };
  if constexpr (code_bits(Kind) == 8) {
    return vreinterpretq_s8_u8(veorq_u8(line(Quad), vdupq_n_u8(0x80)));
  } else {
    constexpr int kLow = low_bits(Kind), kShift = low_shift(Kind, Quad);
    uint8x16_t codes = line(low_plane(Kind, Quad));
    if constexpr (kShift > 0) codes = vshrq_n_u8(codes, kShift);
    if constexpr (kShift + kLow < 8) codes = vandq_u8(codes, vdupq_n_u8(low_mask(Kind)));
    if constexpr (high_bits(Kind) > 0)
      codes = vbslq_u8(vdupq_n_u8(high_mask(Kind) << kLow),
                       vshlq_u8(line(high_plane(Kind, Quad)), vdupq_n_s8(kLow - high_shift(Kind, Quad))), codes);
    if constexpr (has_table(Kind))
      codes = vqtbl1q_u8(vsubq_u8(vld1q_u8(code_table(Kind)), vdupq_n_u8(code_zero(Kind))), codes);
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
      sums[row][part] = pinned(vdotq_laneq_s32(sums[row][part], codes, values[row], Quad % 4));
  }
  asm volatile("" ::: "memory");  // load codes when they are needed: there is no register to keep them in
  if constexpr (Quad + 1 < End) dot_from<Kind, Quad + 1, End>(block, inputs, index, values, sums);
}

template <Format Kind, int First, int End, int Rows, class Input>
[[gnu::always_inline]] inline void dot(const IntegerBlock& block, size_t, const Input* inputs, int index,
                                       Ints (&sums)[Rows][kParts]) {
  auto offset = [&](int row) { return code_zero(Kind) ? inputs[row].offsets[2 * index + (First > 0)] : 0; };
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row)
    for (Ints& sum : sums[row]) sum = vdupq_n_s32(offset(row));
  int8x16_t values[Rows];
  dot_from<Kind, First, End>(block, inputs, index, values, sums);
}

template <Format Kind>
inline Ints add_block(Ints total, Ints sums, Ints factors) {
  return vmlaq_s32(total, sums, factors);
}

template <Format Kind>
[[gnu::always_inline]] inline void expand_factors(const IntegerBlock& block, Ints (&factors)[kFactors][kParts]) {
  for (int part = 0; part < kParts; ++part) {
    auto stored = [&](int line) { return vld1q_u8(block.factors + line * kCacheLine + part * sizeof(Ints)); };
    auto line = [&](int line) {
      if (!has_minimum(Kind)) return stored(line);
      if (has_halves(Kind))
        return line < 4 ? vandq_u8(stored(line), vdupq_n_u8(0x0F)) : vshrq_n_u8(stored(line - 4), 4);
      if (line < 3) return vandq_u8(stored(line), vdupq_n_u8(0x3F));
      return vshrq_n_u8(vsriq_n_u8(stored(2), vsriq_n_u8(stored(1), stored(0), 2), 2), 2);
    };
    constexpr int kCount = factor_count(Kind);
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i)
      factors[i][part] = vshrq_n_s32(vshlq_s32(vreinterpretq_s32_u8(line(i / 4)), vdupq_n_s32(24 - i % 4 * 8)), 24);
  }
}

template <Format Kind>
inline Ints weighted_sums(const Ints (&factors)[kFactors][kParts], int part, const int16_t* sums) {
  Ints total = vdupq_n_s32(0);
  constexpr int kCount = scale_factors(Kind);
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) total = vmlaq_n_s32(total, factors[kCount + i][part], sums[i]);
  return total;
}

}  // namespace forerun::FORERUN_ISA
