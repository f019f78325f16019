// AMX's tile instructions. In assembly, as the intrinsics of GCC 12 do not tell it which memory they read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun::FORERUN_ISA {

constexpr int kTileRows = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

}  // namespace forerun::FORERUN_ISA

#ifdef FORERUN_EMULATED
#include "tests/emulated_amx.h"
#else

namespace forerun::FORERUN_ISA {

inline void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
inline void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
inline void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums[row][output] += Inputs[row][4 * quad + i] * Codes[quad][4 * output + i]. The inputs are signed.
template <int Sums, int Inputs, int Codes, bool SignedCodes>
inline void multiply_tiles() {
  if constexpr (SignedCodes)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Codes));
  else
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Codes));
}

}  // namespace forerun::FORERUN_ISA

#endif
