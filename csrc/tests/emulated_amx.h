// AMX's instructions after Intel's manual. It aborts where the CPU would fault: on tiles whose shapes do not agree.
#pragma once

#include <cstdlib>
#include <cstring>

namespace forerun::FORERUN_ISA {

inline thread_local TileShapes tile_shapes;
inline thread_local int8_t tile_bytes[8][kTileRows][64];

inline void configure_tiles(const TileShapes& shapes) {
  for (int tile = 0; tile < 16; ++tile)
    if (shapes.rows[tile] > (tile < 8 ? kTileRows : 0) || shapes.row_bytes[tile] > 64) std::abort();
  tile_shapes = shapes;
  std::memset(tile_bytes, 0, sizeof tile_bytes);
}

inline void release_tiles() { tile_shapes = {}; }

inline int rows_of(int tile) {
  if (tile_shapes.rows[tile] == 0 || tile_shapes.row_bytes[tile] % 4) std::abort();
  return tile_shapes.rows[tile];
}

template <int Tile>
void zero_tile() {
  std::memset(tile_bytes[Tile], 0, 64 * rows_of(Tile));
}

template <int Tile>
void load_tile(const void* from, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row)
    std::memcpy(tile_bytes[Tile][row], static_cast<const char*>(from) + row * stride, tile_shapes.row_bytes[Tile]);
}

template <int Tile>
void store_tile(void* to, size_t stride) {
  for (int row = 0; row < rows_of(Tile); ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile_bytes[Tile][row], tile_shapes.row_bytes[Tile]);
}

template <int Sums, int Inputs, int Codes, bool SignedCodes>
void multiply_tiles() {
  static_assert(Sums != Inputs && Sums != Codes && Inputs != Codes);
  const uint16_t* widths = tile_shapes.row_bytes;
  if (rows_of(Sums) != rows_of(Inputs) || widths[Inputs] != 4 * rows_of(Codes) || widths[Sums] != widths[Codes])
    std::abort();
  for (int row = 0; row < rows_of(Sums); ++row) {
    int32_t sums[16];
    std::memcpy(sums, tile_bytes[Sums][row], sizeof sums);
    for (int input = 0; input < widths[Inputs]; ++input)
      for (int output = 0; output < widths[Sums] / 4; ++output) {
        int8_t code = tile_bytes[Codes][input / 4][4 * output + input % 4];
        sums[output] += tile_bytes[Inputs][row][input] * (SignedCodes ? code : static_cast<uint8_t>(code));
      }
    std::memcpy(tile_bytes[Sums][row], sums, sizeof sums);
  }
}

}  // namespace forerun::FORERUN_ISA
