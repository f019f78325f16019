// Lets the AVX-512 kernels run on a CPU with AVX2, through SIMDe's portable intrinsics.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Older releases of SIMDe lack these. Each is its AVX2 twin on both halves.
template <class Out, class Half, class In, class Operation>
static inline Out on_halves(In in, Operation operation) {
  Half halves[2];
  __builtin_memcpy(halves, &in, sizeof in);
  decltype(operation(halves[0])) results[2] = {operation(halves[0]), operation(halves[1])};
  return __builtin_bit_cast(Out, results);
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(in) on_halves<simde__m512, __m128i>(in, [](__m128i x) { return _mm256_cvtph_ps(x); })
#define _mm512_cvtps_ph(in, mode) on_halves<__m256i, __m256>(in, [](__m256 x) { return _mm256_cvtps_ph(x, mode); })
#define _mm512_cvtepi32_ps(in) on_halves<simde__m512, __m256i>(in, [](__m256i x) { return _mm256_cvtepi32_ps(x); })
#define _mm512_cvtps_epi32(in) on_halves<simde__m512i, __m256>(in, [](__m256 x) { return _mm256_cvtps_epi32(x); })
#define _mm512_cvtepu16_epi32(in) \
  on_halves<simde__m512i, __m128i>(in, [](__m128i x) { return _mm256_cvtepu16_epi32(x); })
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(in) \
  on_halves<simde__m512i, int64_t>(in, [](int64_t x) { return _mm256_cvtepu8_epi32(_mm_set1_epi64x(x)); })
#undef _mm512_srai_epi32
#define _mm512_srai_epi32(in, bits) \
  on_halves<simde__m512i, __m256i>(in, [](__m256i x) { return _mm256_srai_epi32(x, bits); })

// And their aliases for these are wrong or missing.
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
