// How weights, and the rows multiplied with them, lie in memory. The weight
// layouts are the same on every CPU, so a converted file can be shared.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

enum class Format { f32, f16, bf16, q8, q4 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// A matrix is a run of panels, a panel a run of blocks. Both are padded with zeros.
constexpr int kPanel = 16;  // outputs in a panel: one per vector lane
constexpr int kBlock = 32;  // inputs in a block: they share a scale

template <class T>
struct FloatBlock {
  T values[kBlock][kPanel];
};

// weight = scale * (code - 128); codes[q][output] holds inputs 4q to 4q + 3.
struct Q8Block {
  Half scales[kPanel];
  uint8_t codes[8][kPanel][4];
};

// weight = scale * (code - 8); low nibbles hold inputs 0 to 15, high ones 16 to 31.
struct Q4Block {
  Half scales[kPanel];
  uint8_t codes[4][kPanel][4];
};

// Input rows are encoded once per product and stored as [block][row].
struct FloatInput {
  float values[kBlock];
};

// 16-bit values with one scale for the whole row, in the order that the instruction set prefers.
struct Q8Input {
  int16_t values[kBlock];
  int32_t offset;  // cancels the 128 in the weights' codes
};

struct Q4Input {
  int8_t values[kBlock];
  int32_t offset;  // cancels the 8 in the weights' codes
  float scale;
};

// The functions here are static so that the linker never picks a copy built for a newer CPU.
static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// A weight in units of its scale.
static constexpr int level(const Q8Block& block, int output, int input) {
  return block.codes[input / 4][output][input % 4] - 128;
}
static constexpr int level(const Q4Block& block, int output, int input) {
  return (block.codes[input / 4 % 4][output][input % 4] >> (input / 16 * 4) & 0x0F) - 8;
}

static constexpr size_t block_bytes(Format format) {
  switch (format) {
    case Format::f32: return sizeof(FloatBlock<float>);
    case Format::q8: return sizeof(Q8Block);
    case Format::q4: return sizeof(Q4Block);
    default: return sizeof(FloatBlock<Half>);
  }
}

static constexpr size_t panel_bytes(Format format, int inputs) {
  return block_bytes(format) * ceil_div(inputs, kBlock);
}

static constexpr size_t packed_bytes(Format format, int outputs, int inputs) {
  return panel_bytes(format, inputs) * ceil_div(outputs, kPanel);
}

struct Matrix {
  const uint8_t* data;
  Format format;
  int outputs;
  int inputs;
};

// A page of the cache holds, for each layer and key head, a chunk of keys and then one of values:
// keys as [kPageSlots / 16][head_dim][16], values as [kPageSlots][head_dim rounded up to 16].
constexpr int kPageSlots = 64;

}  // namespace forerun
