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
constexpr int kCacheLine = 64;

// The functions here are static so that the linker never picks a copy built for a newer CPU.
static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// In the float formats, the blocks simply follow each other.
template <class T>
struct FloatBlock {
  T values[kBlock][kPanel];
};

// In the integer formats, weight = scale * (code - zero). A block's codes are cut into cache
// lines of [output][4 inputs], and each line goes to a plane of its own, as do the float16 scales.
// A core then reads several streams at once, which memory serves much faster than one.
//
// q8: plane p holds inputs 4p to 4p + 3. Weights and inputs are both stored after a Hadamard
//     transform of the block, and bounded so that their products can be summed in 16 bits.
// q4: low nibbles hold inputs 0 to 15, high ones 16 to 31.
static constexpr bool is_integer(Format format) { return format == Format::q8 || format == Format::q4; }
static constexpr int code_planes(Format format) { return format == Format::q8 ? 8 : 4; }
static constexpr int code_zero(Format format) { return format == Format::q8 ? 128 : 8; }

// Input rows are encoded once per product and stored as [block][row].
struct FloatInput {
  float values[kBlock];
};

struct ByteInput {
  int8_t values[kBlock];
  int32_t offset;  // cancels the codes' zero, in the form that the instruction set needs
  float scale;
};

struct Matrix {
  uint8_t* data;
  Format format;
  int outputs;
  int inputs;
};

static constexpr size_t first_block(const Matrix& matrix, int panel) {
  return size_t(panel) * ceil_div(matrix.inputs, kBlock);
}

static constexpr size_t block_count(const Matrix& matrix) {
  return first_block(matrix, ceil_div(matrix.outputs, kPanel));
}

// Seven lines past a whole page, so that the planes do not compete for the same cache sets.
static constexpr size_t plane_bytes(const Matrix& matrix) {
  return ((block_count(matrix) + 63) / 64 * 64 + 7) * kCacheLine;
}

static constexpr size_t packed_bytes(const Matrix& matrix) {
  if (is_integer(matrix.format))
    return code_planes(matrix.format) * plane_bytes(matrix) + block_count(matrix) * kPanel * sizeof(Half);
  return block_count(matrix) * (matrix.format == Format::f32 ? sizeof(FloatBlock<float>) : sizeof(FloatBlock<Half>));
}

struct IntegerBlock {
  uint8_t* codes;  // its line in the first plane
  size_t plane;    // bytes from there to its line in the next
  Half* scales;
};

static inline IntegerBlock integer_block(const Matrix& matrix, size_t index) {
  size_t plane = plane_bytes(matrix);
  auto* scales = reinterpret_cast<Half*>(matrix.data + code_planes(matrix.format) * plane);
  return {matrix.data + index * kCacheLine, plane, scales + index * kPanel};
}

// A weight in units of its scale.
static inline int level(Format format, const IntegerBlock& block, int output, int input) {
  int byte = block.codes[input / 4 % code_planes(format) * block.plane + output * 4 + input % 4];
  return (format == Format::q8 ? byte : byte >> (input / 16 * 4) & 0x0F) - code_zero(format);
}

// A page of the cache holds, for each layer and key head, a chunk of keys and then one of values:
// keys as [kPageSlots / 16][head_dim][16], values as [kPageSlots][head_dim rounded up to 16].
constexpr int kPageSlots = 64;

}  // namespace forerun
