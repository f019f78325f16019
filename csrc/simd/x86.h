// Registers and integer dot products for AVX2 and AVX-512, each with or without VNNI.
#pragma once

#ifndef FORERUN_EMULATED  // the tests supply emulated intrinsics instead
// GCC 12 warns thousands of times of the registers that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <type_traits>

#include "weights/formats.h"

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
inline Ints load_bytes(const void* from) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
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
inline Ints load_bytes(const void* from) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
}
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
inline Floats load_part(const Power* from) { return from_bits(MM(slli_epi32)(load_bytes(from), 23)); }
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

// Each lane takes the value of lane ^ Distance.
template <int Distance>
inline Floats swapped(Floats value) {
  if constexpr (Distance <= 2) return MM(shuffle_ps)(value, value, Distance == 1 ? 0xB1 : 0x4E);
#ifdef FORERUN_AVX512
  return _mm512_shuffle_f32x4(value, value, Distance == 4 ? 0xB1 : 0x4E);
#else
  return _mm256_permute2f128_ps(value, value, 1);
#endif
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

inline void narrow(const int32_t* values, int8_t* bytes) {
  __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(load_eight(values), load_eight(values + 8)),
                                      _mm256_packs_epi32(load_eight(values + 16), load_eight(values + 24)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(bytes),
                      _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// Four values, for every lane. Read once for all the parts: clang would read them again after each `pinned`.
template <int Parts>
inline auto quad_at(const int8_t* values) {
#if defined(FORERUN_AVX512) && defined(FORERUN_VNNI) && !defined(FORERUN_EMULATED)
  if constexpr (Parts == 1)
    return values;  // the product itself broadcasts them
  else
#endif
    return broadcast(values);
}

// Adds the products of each lane's four codes with the same four values.
#ifdef FORERUN_VNNI
constexpr bool kWideSums = true;
// In assembly, since compilers copy the sums around these intrinsics, and broadcast by an instruction of its own.
inline Ints add_products(Ints sums, Ints codes, Ints values) {
#if defined(FORERUN_EMULATED)
  sums = MM(dpbusd_epi32)(sums, codes, values);
#elif defined(FORERUN_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(values));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(values));
#endif
  return sums;
}

#if defined(FORERUN_AVX512) && !defined(FORERUN_EMULATED)
inline Ints add_products(Ints sums, Ints codes, const int8_t* values) {
  asm volatile("vpdpbusd %2%{1to16%}, %1, %0"
               : "+v"(sums)
               : "v"(codes), "m"(*reinterpret_cast<const int8_t (*)[4]>(values)));
  return sums;
}
#endif

// A factor meets the low 16 bits of a sum, which hold all of it.
inline Ints add_scaled(Ints total, Ints sums, Ints factors) {
#if defined(FORERUN_EMULATED)
  total = MM(dpwssd_epi32)(total, sums, factors);
#elif defined(FORERUN_AVX512)
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(sums), "v"(factors));
#else
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(total) : "x"(sums), "xm"(factors));
#endif
  return total;
}
#else
// The sums stay 16 bits wide for the whole block, which halves the work.
// They may wrap on the way; the formats see to it that they end in range.
constexpr bool kWideSums = false;
inline Ints add_products(Ints sums, Ints codes, Ints values) {
  return pinned(MM(add_epi16)(sums, MM(maddubs_epi16)(codes, values)));
}
inline Ints add_scaled(Ints total, Ints sums, Ints factors) {
  return MM(add_epi32)(total, MM(madd_epi16)(sums, factors));
}
#endif

// Whether a tile has room for its rows' float sums beside their integer ones.
constexpr bool kSumsFitRegisters = kWidth == 16 && kWideSums;
// Panels that a tile takes at once. These CPUs can multiply faster than they can broadcast the rows' values.
constexpr int kMostPanels = kWidth == 16 && kWideSums ? 2 : 1;

// Nothing bounds these codes of 8 bits, so for narrow sums they are taken a nibble at a time.
constexpr bool by_nibbles(Format format) { return !kWideSums && (format == Format::q8_0 || has_wide_codes(format)); }

// A block's sums times their factors, in the K formats.
template <Format Kind>
inline Ints add_block(Ints total, Ints sums, Ints factors) {
  return has_wide_codes(Kind) ? MM(add_epi32)(total, MM(mullo_epi32)(sums, factors)) : add_scaled(total, sums, factors);
}

// From the sums of the inputs that meet bytes 0 and 1, and bytes 2 and 3, of the codes.
inline int32_t offset_for(Format format, uint32_t first_sum, uint32_t second_sum) {
  int zero = by_nibbles(format) ? code_zero(format) >> 4 : code_zero(format);
  return kWideSums ? -zero * (first_sum + second_sum) : (-zero * first_sum & 0xFFFF) | -zero * second_sum << 16;
}

// The bits of each byte that `mask` leaves after a shift to the right, or to the left if that is negative.
[[gnu::always_inline]] inline Ints bits_of(Ints bytes, int shift, int mask) {
  Ints moved = shift > 0 ? MM(srli_epi16)(bytes, shift) : shift < 0 ? MM(slli_epi16)(bytes, -shift) : bytes;
  return MM_BITS (and)(moved, MM(set1_epi8)(mask));
}

enum class Take { code, low_nibble, high_nibble };

template <Format Kind, Take Bits>
[[gnu::always_inline]] inline Ints looked_up(Ints places) {
  struct Table {
    uint8_t codes[sizeof(Ints)];
  };
  static constexpr Table kTable = [] {
    Table table{};
    for (int i = 0; uint8_t& entry : table.codes) {
      int code = code_table(Kind)[i++ % 16];
      entry = Bits == Take::code ? code : Bits == Take::low_nibble ? code & 0x0F : code >> 4;
    }
    return table;
  }();
  return MM(shuffle_epi8)(load_ints(kTable.codes), places);
}

// `low` is the line of the quad's low bits.
template <Format Kind, Take Bits>
[[gnu::always_inline]] inline Ints codes_in(Ints low, const uint8_t* first, size_t plane, int quad) {
  if (code_bits(Kind) == 8) return Bits == Take::code ? low : bits_of(low, Bits == Take::high_nibble ? 4 : 0, 0x0F);
  low = bits_of(low, low_shift(Kind, quad), low_mask(Kind));
  if constexpr (has_table(Kind)) return looked_up<Kind, Bits>(low);
  if (!high_bits(Kind)) return low;
  Ints high = load_ints(first + high_plane(Kind, quad) * plane);
  return MM_BITS(or)(low, bits_of(high, high_shift(Kind, quad) - low_bits(Kind), high_mask(Kind) << low_bits(Kind)));
}

template <Format Kind>
[[gnu::always_inline]] inline Ints codes_of(const uint8_t* first, size_t plane, int quad) {
  return codes_in<Kind, Take::code>(load_ints(first + low_plane(Kind, quad) * plane), first, plane, quad);
}

// From so many tiles on, it pays to unpack a span once for all; 0 if it never does. A tile of two panels is short of
// loads, of which unpacked codes take more.
constexpr int tiles_to_unpack(Format format) {
  return by_nibbles(format) ? 0 : kMostPanels == 1 ? 2 : high_bits(format) ? 3 : 8;
}

template <Format Kind>
void unpack(const IntegerBlock& span, uint8_t* bytes) {
  for (size_t at = 0; at < UnpackedBlock::plane; at += sizeof(Ints))
#pragma GCC unroll 8
    for (int quad = 0; quad < kBlock / 4; ++quad)
      MM_BITS(storeu)(reinterpret_cast<Ints*>(bytes + quad * UnpackedBlock::plane + at),
                      codes_of<Kind>(span.codes + at, span.plane, quad));
}

template <Format Kind, Take Bits, int First, int End, int Rows, int Parts, class Block, class Input>
[[gnu::always_inline]] inline void dot_of(const Block& block, size_t apart, const Input* inputs, int index,
                                          Ints (&sums)[Rows][Parts]) {
  constexpr bool kFromZero = Bits == Take::low_nibble || code_zero(Kind) == 0;
  constexpr Format kLayout = std::is_same_v<Block, UnpackedBlock> ? Format::q8 : Kind;
  // With registers to spare, the two quads of a line follow each other, and it is read once.
  constexpr bool kByLine = Parts > kParts && low_bits(kLayout) == 4 && End - First == 8;
  Ints lines[Parts];
#pragma GCC unroll 8
  for (int step = First; step < End; ++step) {
    int quad = kByLine ? step / 2 + step % 2 * 4 : step;
    Ints codes[Parts];
    for (int part = 0; part < Parts; ++part) {
      const uint8_t* first = block.codes + part / kParts * apart + part % kParts * sizeof(Ints);
      if (!kByLine || step % 2 == 0) lines[part] = load_ints(first + low_plane(kLayout, quad) * block.plane);
      if (kByLine) lines[part] = pinned(lines[part]);
      codes[part] = pinned(codes_in<kLayout, Bits>(lines[part], first, block.plane, quad));
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      auto values = quad_at<Parts>(inputs[row].values + index * kBlock + quad * 4);
      Ints start =
          step > First || kFromZero ? MM_BITS(setzero)() : broadcast(inputs[row].offsets + 2 * index + (First > 0));
      for (int part = 0; part < Parts; ++part)
        sums[row][part] = add_products(step > First ? sums[row][part] : start, codes[part], values);
    }
    asm volatile("" ::: "memory");  // load codes when they are needed: there is no register to keep them in
  }
  if constexpr (!kWideSums && (!has_spans(Kind) || has_wide_codes(Kind))) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row)
      for (Ints& sum : sums[row]) sum = MM(madd_epi16)(sum, MM(set1_epi16)(Bits == Take::high_nibble ? 16 : 1));
  }
}

// Each row's exact products with the block's levels, over the quads from First up to End of its index'th block.
// In the K formats, only add_block can read them. With the parts of two panels, the second's codes lie `apart`.
template <Format Kind, int First, int End, int Rows, int Parts, class Block, class Input>
[[gnu::always_inline]] inline void dot(const Block& block, size_t apart, const Input* inputs, int index,
                                       Ints (&sums)[Rows][Parts]) {
  if constexpr (by_nibbles(Kind)) {
    Ints low[Rows][Parts];
    dot_of<Kind, Take::low_nibble, First, End>(block, apart, inputs, index, low);
    dot_of<Kind, Take::high_nibble, First, End>(block, apart, inputs, index, sums);
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row)
      for (int part = 0; part < Parts; ++part) sums[row][part] = MM(add_epi32)(sums[row][part], low[row][part]);
  } else {
    dot_of<Kind, Take::code, First, End>(block, apart, inputs, index, sums);
  }
}

// Widens two of each lane's bytes to its two halves. A byte of -1 gives 0.
template <bool Signed>
[[gnu::always_inline]] inline Ints widened(Ints bytes, int low, int high) {
  auto half = [](int lane, int byte) {
    return byte < 0 ? 0x8080u : Signed ? 0x80u | (4 * lane + byte) << 8 : 0x8000u | (4 * lane + byte);
  };
  uint32_t order[kWidth];
#pragma GCC unroll 16
  for (int lane = 0; lane < kWidth; ++lane) order[lane] = half(lane % 4, low) | half(lane % 4, high) << 16;
  Ints halves = MM(shuffle_epi8)(bytes, load_ints(order));
  return Signed ? MM(srai_epi16)(halves, 8) : halves;
}

// The scales' factors as add_block takes them, and then the minimums' as weighted_sums does: in pairs.
template <Format Kind>
[[gnu::always_inline]] inline void expand_factors(const IntegerBlock& block, Ints (&factors)[kFactors][kParts]) {
  for (int part = 0; part < kParts; ++part) {
    auto stored = [&](int line) { return load_ints(block.factors + line * kCacheLine + part * sizeof(Ints)); };
    auto line = [&](int line) {
      if (!has_minimum(Kind)) return stored(line);
      if (has_halves(Kind)) return bits_of(stored(line % 4), line / 4 * 4, 0x0F);
      if (line < 3) return bits_of(stored(line), 0, 0x3F);
      return MM_BITS(or)(MM_BITS(or)(bits_of(stored(0), 6, 0x03), bits_of(stored(1), 4, 0x0C)),
                         bits_of(stored(2), 2, 0x30));
    };
    constexpr int kCount = factor_count(Kind);
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) {
      if (has_wide_codes(Kind))
        factors[i][part] = MM(srai_epi32)(widened<true>(line(i / 4), -1, i % 4), 16);
      else if (i < scale_factors(Kind))
        factors[i][part] = widened<!has_minimum(Kind)>(line(i / 4), i % 4, kWideSums ? -1 : i % 4);
      else if (i % 2 == 0)
        factors[i][part] = widened<false>(line(i / 4), i % 4, i % 4 + 1);
    }
  }
}

template <Format Kind>
inline Ints weighted_sums(const Ints (&factors)[kFactors][kParts], int part, const int16_t* sums) {
  constexpr int kCount = scale_factors(Kind);
  Ints total = MM(madd_epi16)(broadcast(sums), factors[kCount][part]);
#pragma GCC unroll 8
  for (int i = 2; i < kCount; i += 2) total = add_scaled(total, broadcast(sums + i), factors[kCount + i][part]);
  return total;
}

}  // namespace forerun::FORERUN_ISA
