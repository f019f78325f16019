// Sixteen floats, in as many registers as that takes. Kernels written over this
// type do the same arithmetic in the same order on every instruction set.
#pragma once

#if defined(FORERUN_X86)
#include "simd/x86.h"
#elif defined(FORERUN_NEON)
#include "simd/neon.h"
#else
#include "simd/scalar.h"
#endif

namespace forerun::FORERUN_ISA {

constexpr float kInfinity = __builtin_inff();

// Not std::min and std::max: the linker could share those between instruction sets.
template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T most(T a, T b) {
  return a > b ? a : b;
}

struct Vector {
  Floats parts[kParts];
};

template <class Make>
[[gnu::always_inline]] inline Vector by_part(Make make) {
  Vector result;
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) result.parts[part] = make(part);
  return result;
}

inline Vector splat(float value) {
  return by_part([&](int) { return splat_part(value); });
}
template <class T>
inline Vector load(const T* from) {
  return by_part([&](int p) { return load_part(from + p * kWidth); });
}
// Storing as integers rounds to nearest.
template <class T>
inline void store(T* to, Vector value) {
#pragma GCC unroll 4
  for (int part = 0; part < kParts; ++part) store_part(to + part * kWidth, value.parts[part]);
}

#define FORERUN_LANEWISE(name, operation)                                     \
  inline Vector name(Vector a, Vector b) {                                    \
    return by_part([&](int p) { return operation(a.parts[p], b.parts[p]); }); \
  }
FORERUN_LANEWISE(operator+, add)
FORERUN_LANEWISE(operator-, subtract)
FORERUN_LANEWISE(operator*, times)
FORERUN_LANEWISE(operator/, divide)
FORERUN_LANEWISE(max, larger)
FORERUN_LANEWISE(min, smaller)
#undef FORERUN_LANEWISE

inline Vector fma(Vector a, Vector b, Vector c) {
  return by_part([&](int p) { return fused(a.parts[p], b.parts[p], c.parts[p]); });
}
inline Vector abs(Vector value) { return max(value, splat(0) - value); }
inline Vector clamp(Vector value, float low, float high) { return min(max(value, splat(low)), splat(high)); }

// To the nearest whole number, for magnitudes under 2^22.
inline Vector round(Vector value) { return (value + splat(0x1.8p23f)) - splat(0x1.8p23f); }

inline bool any_above(Vector value, float threshold) {
  Floats top = value.parts[0];
  for (int part = 1; part < kParts; ++part) top = larger(top, value.parts[part]);
  return any_greater(top, splat_part(threshold));
}

// Each lane takes the value of lane ^ Distance.
template <int Distance>
inline Vector partner(Vector value) {
  if constexpr (Distance < kWidth)
    return by_part([&](int p) { return swapped<Distance>(value.parts[p]); });
  else
    return by_part([&](int p) { return value.parts[p ^ Distance / kWidth]; });
}

// Each lane gets the sum of those that it reaches by steps of these distances.
template <int... Distances>
inline Vector sum_across(Vector value) {
  return ((value = value + partner<Distances>(value)), ...);
}

inline float first_lane(Vector value) {
  float lane;
  __builtin_memcpy(&lane, &value.parts[0], sizeof lane);
  return lane;
}

inline float sum_of(Vector value) { return first_lane(sum_across<8, 4, 2, 1>(value)); }

inline float max_of(Vector value) {
  value = max(value, partner<8>(value));
  value = max(value, partner<4>(value));
  value = max(value, partner<2>(value));
  return first_lane(max(value, partner<1>(value)));
}

// The first `count` floats, then `filler`.
inline Vector load_some(const float* from, int count, float filler) {
  if (count >= kPanel) return load(from);
  float lanes[kPanel];
  for (int i = 0; i < kPanel; ++i) lanes[i] = i < count ? from[i] : filler;
  return load(lanes);
}

// Saturates at e^-60 and e^60, which keeps slow denormals out of later products.
[[gnu::always_inline]] inline Vector exp(Vector x) {
  x = clamp(x, -60, 60);
  Vector whole = round(x * splat(1.44269504f));
  Vector rest = fma(whole, splat(-1.42860677e-6f), fma(whole, splat(-0.693145752f), x));  // ln 2 in two parts
  Vector series = splat(1.f / 720);
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
#pragma GCC unroll 6
  for (float term : kTaylor) series = fma(series, rest, splat(term));
  return series * by_part([&](int p) { return power_of_two(whole.parts[p]); });
}

// Into the second-level cache. The address need not be valid, so it is formed as an integer.
inline void prefetch(const void* base, ptrdiff_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + ahead), 0, 2);
#ifndef __clang__    // which would read everything again from memory
  asm volatile("");  // or GCC finds that this function has no effect, and drops its calls
#endif
}

}  // namespace forerun::FORERUN_ISA
