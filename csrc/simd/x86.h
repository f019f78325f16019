// Registers and integer dot products for AVX2, and for AVX-512 with or without VNNI.
#pragma once

#ifndef FORERUN_EMULATED  // the tests supply emulated intrinsics instead
#include <immintrin.h>
#endif

#include "formats.h"

namespace forerun::FORERUN_ISA {

#ifdef FORERUN_AVX512
#define MM(name) _mm512_##name
#define MM_BITS(name) _mm512_##name##_si512
using Floats = __m512;
using Ints = __m512i;
using Shorts = __m256i;
constexpr int kWidth = 16;
constexpr int kTile = 12;
inline Shorts load_shorts(const void* from) { return _mm256_loadu_si256(static_cast<const Shorts*>(from)); }
inline void store_shorts(void* to, Shorts value) { _mm256_storeu_si256(static_cast<Shorts*>(to), value); }
inline Floats from_bits(Ints bits) { return _mm512_castsi512_ps(bits); }
inline bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
#else
#define MM(name) _mm256_##name
#define MM_BITS(name) _mm256_##name##_si256
using Floats = __m256;
using Ints = __m256i;
using Shorts = __m128i;
constexpr int kWidth = 8;
constexpr int kTile = 6;
inline Shorts load_shorts(const void* from) { return _mm_loadu_si128(static_cast<const Shorts*>(from)); }
inline void store_shorts(void* to, Shorts value) { _mm_storeu_si128(static_cast<Shorts*>(to), value); }
inline Floats from_bits(Ints bits) { return _mm256_castsi256_ps(bits); }
inline bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0; }
#endif

constexpr int kParts = kPanel / kWidth;

inline Ints load_ints(const void* from) { return MM_BITS(loadu)(static_cast<const Ints*>(from)); }
inline Floats splat_part(float value) { return MM(set1_ps)(value); }
inline Floats load_part(const float* from) { return MM(loadu_ps)(from); }
inline Floats load_part(const Half* from) { return MM(cvtph_ps)(load_shorts(from)); }
inline Floats load_part(const BFloat* from) {
  return from_bits(MM(slli_epi32)(MM(cvtepu16_epi32)(load_shorts(from)), 16));
}
inline void store_part(float* to, Floats value) { MM(storeu_ps)(to, value); }
inline void store_part(Half* to, Floats value) { store_shorts(to, MM(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT)); }
inline void store_part(int32_t* to, Floats value) {
  MM_BITS(storeu)(reinterpret_cast<Ints*>(to), MM(cvtps_epi32)(value));
}
inline Floats add(Floats a, Floats b) { return MM(add_ps)(a, b); }
inline Floats subtract(Floats a, Floats b) { return MM(sub_ps)(a, b); }
inline Floats times(Floats a, Floats b) { return MM(mul_ps)(a, b); }
inline Floats divide(Floats a, Floats b) { return MM(div_ps)(a, b); }
inline Floats fused(Floats a, Floats b, Floats c) { return MM(fmadd_ps)(a, b, c); }
inline Floats larger(Floats a, Floats b) { return MM(max_ps)(a, b); }
inline Floats smaller(Floats a, Floats b) { return MM(min_ps)(a, b); }
inline Floats to_floats(Ints value) { return MM(cvtepi32_ps)(value); }
inline Floats power_of_two(Floats whole) {
  return from_bits(MM(slli_epi32)(MM(add_epi32)(MM(cvtps_epi32)(whole), MM(set1_epi32)(127)), 23));
}

// Without this the compiler reorders the integer sums and spills the tile to the stack.
inline Ints pinned(Ints value) {
#ifndef FORERUN_EMULATED
  asm volatile("" : "+v"(value));
#endif
  return value;
}

inline Ints broadcast(const void* four_bytes) {
  int32_t word;
  __builtin_memcpy(&word, four_bytes, sizeof word);
  return MM(set1_epi32)(word);
}

inline __m256i load_eight(const int32_t* from) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)); }

// Each four values are stored as 0, 2, 1, 3, to meet the even and then the odd bytes of the codes.
inline void arrange(const int32_t* values, Q8Input& input) {
  for (int i = 0; i < kBlock; i += 16) {
    __m256i words = _mm256_packs_epi32(_mm256_shuffle_epi32(load_eight(values + i), 0xD8),
                                       _mm256_shuffle_epi32(load_eight(values + i + 8), 0xD8));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(input.values + i), _mm256_permute4x64_epi64(words, 0xD8));
  }
}

// Bytes times words: the byte-by-byte instruction of AVX2 would saturate, and is no faster.
template <int Rows>
[[gnu::always_inline]] inline void dot(const Q8Block& block, const Q8Input* inputs, Ints (&sums)[Rows][kParts]) {
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (int part = 0; part < kParts; ++part) sums[row][part] = broadcast(&inputs[row].offset);
#pragma GCC unroll 16
  for (int pair = 0; pair < kBlock / 2; ++pair) {
    Ints weights[kParts];
    for (int part = 0; part < kParts; ++part) {
      Ints codes = load_ints(block.codes[pair % 8][part * kWidth]);
      weights[part] = pair < 8 ? MM_BITS(and)(codes, MM(set1_epi16)(0xFF)) : MM(srli_epi16)(codes, 8);
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      Ints values = broadcast(inputs[row].values + pair % 8 * 4 + pair / 8 * 2);
      for (int part = 0; part < kParts; ++part)
#ifdef FORERUN_VNNI
        sums[row][part] = pinned(_mm512_dpwssd_epi32(sums[row][part], weights[part], values));
#else
        sums[row][part] = pinned(MM(add_epi32)(sums[row][part], MM(madd_epi16)(weights[part], values)));
#endif
    }
    if (pair == 7) asm volatile("" ::: "memory");  // reload the codes: there is no register to keep them in
  }
}

// Without VNNI the sums stay 16 bits wide for the whole block: 16 * 15 * 127 fits.
template <int Rows>
[[gnu::always_inline]] inline void dot(const Q4Block& block, const Q4Input* inputs, Ints (&sums)[Rows][kParts]) {
#pragma GCC unroll 8
  for (int quad = 0; quad < kBlock / 4; ++quad) {
    Ints weights[kParts];
    for (int part = 0; part < kParts; ++part) {
      Ints codes = load_ints(block.codes[quad % 4][part * kWidth]);
      weights[part] = MM_BITS(and)(quad < 4 ? codes : MM(srli_epi16)(codes, 4), MM(set1_epi8)(0x0F));
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      Ints values = broadcast(inputs[row].values + quad * 4);
      for (int part = 0; part < kParts; ++part) {
        Ints& sum = sums[row][part];
#ifdef FORERUN_VNNI
        sum = pinned(_mm512_dpbusd_epi32(quad ? sum : broadcast(&inputs[row].offset), weights[part], values));
#else
        Ints products = MM(maddubs_epi16)(weights[part], values);
        sum = pinned(quad ? MM(add_epi16)(sum, products) : products);
#endif
      }
    }
    if (quad == 3) asm volatile("" ::: "memory");
  }
#ifndef FORERUN_VNNI
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row)
    for (Ints& sum : sums[row])
      sum = MM(add_epi32)(MM(madd_epi16)(sum, MM(set1_epi16)(1)), broadcast(&inputs[row].offset));
#endif
}

}  // namespace forerun::FORERUN_ISA
