// How weights, and the rows multiplied with them, lie in memory. The weight
// layouts are the same on every CPU, so a converted file can be shared.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

// q8 and q4 are what Forerun quantises to. Those after them hold GGUF's types of the same names, and q4 its Q4_0.
enum class Format {
  f32,
  f16,
  bf16,
  q8,
  q4,
  q8_0,
  q4_1,
  q5_0,
  q5_1,
  iq4_nl,
  mxfp4,
  iq4_xs,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k
};
constexpr Format kLastFormat = Format::q6_k;

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

struct Power {       // of two
  uint8_t exponent;  // as in a float, where 0 gives zero
};

// A matrix is a run of panels, a panel a run of blocks. Both are padded with zeros.
constexpr int kPanel = 16;  // outputs in a panel: one per vector lane
constexpr int kBlock = 32;  // inputs in a block: they share a scale
constexpr int kSpan = 8;    // blocks that share a float scale in the K formats
constexpr int kCacheLine = 64;

// The functions here are static so that the linker never picks a copy built for a newer CPU.
static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// In the float formats, the blocks simply follow each other.
template <class T>
struct FloatBlock {
  T values[kBlock][kPanel];
};

// In the integer formats, weight = scale * (code - zero). A block's codes are cut into cache lines of
// [output][4 inputs], and each line goes to a plane of its own, as do the scales. A core then reads several
// streams at once, which memory serves much faster than one. Quad q is inputs 4q to 4q + 3.
//
// 8 bits: plane q holds quad q. In q8, weights and inputs are both stored after a Hadamard
//         transform of the block, and bounded so that their products can be summed in 16 bits.
// 4 bits: the low nibbles of plane q hold quad q, and the high ones quad q + 4.
// 2 bits: plane q holds quads q, q + 2, q + 4 and q + 6, from its lowest bits.
// 3, 5 and 6 bits: as with 2 or 4, and the further bits of each quad in turn fill the next planes from their lowest.
static constexpr bool is_integer(Format format) { return format >= Format::q8; }

static constexpr int code_bits(Format format) {  // also its number of planes
  switch (format) {
    case Format::q8:
    case Format::q8_0: return 8;
    case Format::q6_k: return 6;
    case Format::q5_0:
    case Format::q5_1:
    case Format::q5_k: return 5;
    case Format::q3_k: return 3;
    case Format::q2_k: return 2;
    default: return 4;
  }
}

// In some formats of 4 bits, what is stored is the code's place in a table.
static constexpr bool has_wide_codes(Format format) { return format == Format::iq4_nl || format == Format::iq4_xs; }
static constexpr bool has_table(Format format) { return has_wide_codes(format) || format == Format::mxfp4; }
constexpr uint8_t kIq4Codes[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFp4Codes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
static constexpr const uint8_t* code_table(Format format) { return has_wide_codes(format) ? kIq4Codes : kFp4Codes; }

static constexpr int code_zero(Format format) {
  if (has_table(format)) return has_wide_codes(format) ? 128 : kFp4Codes[0];
  return format == Format::q2_k || format == Format::q4_k || format == Format::q5_k ? 0 : 1 << (code_bits(format) - 1);
}

// Where a quad's low bits lie, and the one or two above them if there are any.
static constexpr int low_bits(Format format) { return code_bits(format) < 4 ? 2 : code_bits(format) < 8 ? 4 : 8; }
static constexpr int low_plane(Format format, int quad) { return quad % low_bits(format); }
static constexpr int low_shift(Format format, int quad) { return quad - low_plane(format, quad); }
static constexpr int low_mask(Format format) { return (1 << low_bits(format)) - 1; }
static constexpr int high_bits(Format format) { return code_bits(format) - low_bits(format); }
static constexpr int high_plane(Format format, int quad) { return low_bits(format) + quad * high_bits(format) / 8; }
static constexpr int high_shift(Format format, int quad) { return quad * high_bits(format) % 8; }
static constexpr int high_mask(Format format) { return (1 << high_bits(format)) - 1; }

// Here weight = scale * code + minimum.
static constexpr bool has_minimum(Format format) {
  return format == Format::q4_1 || format == Format::q5_1 || code_zero(format) == 0;
}

// A block has a panel of float16 scales, then one of minimums if the format has them; mxfp4's scales are Powers. In the
// K formats a span has those, and before them whole factors, in cache lines of [output][4 factors]. The factors of the
// minimums, which are subtracted, are numbered after those of the scales.
//
// iq4_xs:     a signed byte for each block.
// q3_k, q6_k: a signed byte for each half of a block.
// q2_k:       a byte for each half: the scale's factor in its low nibble, and the minimum's in the other.
// q4_k, q5_k: six bits for each block's scale, and for its minimum. The fourth line is spread over the top two bits of
//             the other three.
static constexpr bool has_spans(Format format) { return format >= Format::iq4_xs; }
static constexpr bool has_halves(Format format) {
  return format == Format::q2_k || format == Format::q3_k || format == Format::q6_k;
}
static constexpr int scale_factors(Format format) { return has_halves(format) ? 2 * kSpan : kSpan; }
static constexpr int factor_count(Format format) { return scale_factors(format) * (has_minimum(format) ? 2 : 1); }
static constexpr int blocks_per_scale(Format format) { return has_spans(format) ? kSpan : 1; }
static constexpr int scale_count(Format format) {  // in Halves
  return format == Format::mxfp4 ? kPanel / 2 : has_minimum(format) ? 2 * kPanel : kPanel;
}
static constexpr int factor_bytes(Format format) {
  return has_spans(format) ? (has_halves(format) ? 4 : has_minimum(format) ? 3 : 2) * kCacheLine : 0;
}
static constexpr int scaling_bytes(Format format) { return factor_bytes(format) + scale_count(format) * sizeof(Half); }
constexpr int kFactors = 4 * kSpan;  // at most

// Input rows are encoded once per product and stored as [block][row], or for the K formats as [span][row].
struct FloatInput {
  float values[kBlock];
};

struct ByteInput {
  int8_t values[kBlock];
  int32_t offsets[1];  // cancels the codes' zero, in the form that the instruction set needs
  float scale;
  float sum;  // of the values
};

struct SpanInput {
  int8_t values[kSpan * kBlock];
  union {
    int32_t offsets[2 * kSpan];  // for each half, or at the even places for each block
    int16_t sums[2 * kSpan];     // with has_minimum, of the values that share a factor
  };
  float scale;
};

// A LoRA: a row goes through `down` and then `up`, and that is added to its product with a matrix. Several may lie side
// by side, each for some of the outputs.
struct Adapter {
  const uint8_t* down;  // [expert][panel of ranks][input][kPanel]
  const uint8_t* up;    // [panel of outputs][depth][kPanel]
  Format format;        // f32 or bf16
  const int* firsts;    // [panel of outputs]: the first of the ranks that it reads
  int experts, ranks, inputs, panels, depth;
};

struct Matrix {
  uint8_t* data;
  Format format;
  int outputs;
  int inputs;
  const Adapter* adapter = nullptr;
};

static constexpr size_t encoded_unit_bytes(Format format) {
  return has_spans(format) ? sizeof(SpanInput) : is_integer(format) ? sizeof(ByteInput) : sizeof(FloatInput);
}

static constexpr size_t encoded_row_bytes(const Matrix& matrix) {
  return ceil_div(matrix.inputs, kBlock) / blocks_per_scale(matrix.format) * encoded_unit_bytes(matrix.format);
}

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
  Format format = matrix.format;
  size_t blocks = block_count(matrix);
  if (!is_integer(format))
    return blocks * (format == Format::f32 ? sizeof(FloatBlock<float>) : sizeof(FloatBlock<Half>));
  return code_bits(format) * plane_bytes(matrix) + blocks / blocks_per_scale(format) * scaling_bytes(format);
}

struct IntegerBlock {
  uint8_t* codes;  // its line in the first plane
  size_t plane;    // bytes from there to its line in the next
  uint8_t* factors;
  Half* scales;
};

// A block of a span whose codes have been unpacked into the planes of a format of 8 bits.
struct UnpackedBlock {
  static constexpr size_t plane = kSpan * kCacheLine, kSpanBytes = kBlock / 4 * plane;
  const uint8_t* codes;
};

static inline IntegerBlock integer_block(const Matrix& matrix, size_t index) {
  Format format = matrix.format;
  size_t plane = plane_bytes(matrix);
  uint8_t* factors = matrix.data + code_bits(format) * plane + index / blocks_per_scale(format) * scaling_bytes(format);
  return {matrix.data + index * kCacheLine, plane, factors, reinterpret_cast<Half*>(factors + factor_bytes(format))};
}

static inline int factor(Format format, const IntegerBlock& block, int output, int index) {
  auto byte = [&](int line) { return block.factors[line * kCacheLine + output * 4 + index % 4]; };
  if (!has_minimum(format)) return static_cast<int8_t>(byte(index / 4));
  if (has_halves(format)) return byte(index / 4 % 4) >> index / 16 * 4 & 0x0F;
  return index < 12 ? byte(index / 4) & 0x3F : byte(0) >> 6 | byte(1) >> 6 << 2 | byte(2) >> 6 << 4;
}

// A weight's code, less the zero.
static inline int level(Format format, const IntegerBlock& block, int output, int input) {
  const uint8_t* bytes = block.codes + output * 4 + input % 4;
  int quad = input / 4,
      code = bytes[low_plane(format, quad) * block.plane] >> low_shift(format, quad) & low_mask(format);
  if (high_bits(format))
    code |= (bytes[high_plane(format, quad) * block.plane] >> high_shift(format, quad) & high_mask(format))
            << low_bits(format);
  return (has_table(format) ? code_table(format)[code] : code) - code_zero(format);
}

}  // namespace forerun
