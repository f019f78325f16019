// The reference: one lane at a time, in plain C++.
#pragma once

#include <bit>
#include <cmath>

#include "weights/formats.h"

namespace forerun::FORERUN_ISA {

using Floats = float;
using Ints = int32_t;
constexpr int kWidth = 1;
constexpr int kTile = 1;
constexpr bool kSumsFitRegisters = false;
constexpr int kMostPanels = 1;
constexpr int tiles_to_unpack(Format) { return 0; }
constexpr int kParts = kPanel;

inline Floats splat_part(float value) { return value; }
inline Floats load_part(const float* from) { return *from; }
inline Floats load_part(const BFloat* from) { return std::bit_cast<float>(uint32_t{from->bits} << 16); }
inline Floats load_part(const Power* from) { return std::bit_cast<float>(uint32_t{from->exponent} << 23); }

inline Floats load_part(const Half* from) {
  uint32_t magnitude = (from->bits & 0x7FFFu) << 13;
  float value = magnitude >= 0x0F800000u ? std::bit_cast<float>(magnitude | 0x7F800000u)
                                         : std::bit_cast<float>(magnitude) * 0x1p112f;
  return from->bits & 0x8000 ? -value : value;
}

inline void store_part(float* to, Floats value) { *to = value; }
inline void store_part(int32_t* to, Floats value) { *to = static_cast<int32_t>(std::lrint(value)); }

inline void store_part(Half* to, Floats value) {
  float magnitude = std::fabs(value);
  long bits = std::isnan(value) ? 0x7E00 : 0x7C00;
  if (magnitude < 65520.f) {
    int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
    bits = ((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent));
  }
  to->bits = static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

inline Floats add(Floats a, Floats b) { return a + b; }
inline Floats subtract(Floats a, Floats b) { return a - b; }
inline Floats times(Floats a, Floats b) { return a * b; }
inline Floats divide(Floats a, Floats b) { return a / b; }
inline Floats fused(Floats a, Floats b, Floats c) { return std::fma(a, b, c); }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline bool any_greater(Floats a, Floats b) { return a > b; }
inline Floats to_floats(Ints value) { return static_cast<float>(value); }
inline Floats power_of_two(Floats whole) { return std::ldexp(1.f, static_cast<int>(std::lrint(whole))); }

template <int Distance>
Floats swapped(Floats value);  // never needed: a register has one lane

inline void narrow(const int32_t* values, int8_t* bytes) {
  for (int i = 0; i < kBlock; ++i) bytes[i] = static_cast<int8_t>(values[i]);
}

inline int32_t offset_for(Format, uint32_t, uint32_t) { return 0; }

template <Format Kind, int First, int End, int Rows, class Input>
inline void dot(const IntegerBlock& block, size_t, const Input* inputs, int index, Ints (&sums)[Rows][kParts]) {
  for (int row = 0; row < Rows; ++row)
    for (int output = 0; output < kPanel; ++output) {
      Ints sum = 0;
#pragma GCC unroll 32
      for (int i = 4 * First; i < 4 * End; ++i)
        sum += level(Kind, block, output, i) * inputs[row].values[index * kBlock + i];
      sums[row][output] = sum;
    }
}

template <Format Kind>
inline Ints add_block(Ints total, Ints sums, Ints factors) {
  return total + sums * factors;
}

template <Format Kind>
inline void expand_factors(const IntegerBlock& block, Ints (&factors)[kFactors][kParts]) {
  for (int i = 0; i < factor_count(Kind); ++i)
    for (int output = 0; output < kPanel; ++output) factors[i][output] = factor(Kind, block, output, i);
}

template <Format Kind>
inline Ints weighted_sums(const Ints (&factors)[kFactors][kParts], int part, const int16_t* sums) {
  Ints total = 0;
  for (int i = 0; i < scale_factors(Kind); ++i) total += factors[scale_factors(Kind) + i][part] * sums[i];
  return total;
}

}  // namespace forerun::FORERUN_ISA
