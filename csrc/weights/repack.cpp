#include "weights/repack.h"

#include <algorithm>
#include <cstring>

namespace forerun {
namespace {

// The bytes of what shares a float16 scale: a block, or a span in the K formats.
int unit_bytes(Format format) {
  switch (format) {
    case Format::mxfp4: return 17;
    case Format::iq4_nl:
    case Format::q4: return 18;
    case Format::q4_1: return 20;
    case Format::q5_0: return 22;
    case Format::q5_1: return 24;
    case Format::q8_0: return 34;
    case Format::q2_k: return 84;
    case Format::q3_k: return 110;
    case Format::iq4_xs: return 136;
    case Format::q4_k: return 144;
    case Format::q5_k: return 176;
    case Format::q6_k: return 210;
    default: return 0;
  }
}

struct Block {
  uint8_t codes[kBlock];
  Half scales[2];
};

// The scale, the minimum if any, the codes' fifth bits if any, and the codes: as bytes, or as nibbles 16 apart.
Block read_block(Format format, const uint8_t* bytes) {
  Block block{};
  int header = format == Format::mxfp4 ? 1 : has_minimum(format) ? 4 : 2;
  std::memcpy(block.scales, bytes, header);
  const uint8_t *fifths = bytes + header, *codes = fifths + (code_bits(format) == 5 ? 4 : 0);
  for (int i = 0; i < kBlock; ++i) {
    block.codes[i] = code_bits(format) == 8 ? codes[i] ^ 0x80 : codes[i % 16] >> (i / 16 * 4) & 0x0F;
    if (code_bits(format) == 5) block.codes[i] |= (fifths[i / 8] >> i % 8 & 1) << 4;
  }
  return block;
}

// Q4_K and Q5_K: the scale, the negated minimum, sixteen 6-bit factors in 12 bytes, 32 bytes of fifth bits if any,
// and 32 bytes of nibbles for each pair of blocks.
Block read_k_block(Format format, const uint8_t* span, int index) {
  Block block{};
  std::memcpy(block.scales, span, 4);
  const uint8_t* fifths = span + 16;
  const uint8_t* nibbles = fifths + (code_bits(format) == 5 ? kBlock : 0) + index / 2 * kBlock;
  int fifth = code_bits(format) == 5;
  for (int i = 0; i < kBlock; ++i)
    block.codes[i] = (nibbles[i] >> index % 2 * 4 & 0x0F) | (fifths[i] >> index & fifth) << 4;
  return block;
}

// 128 bytes of nibbles, 64 of pairs of bits, 16 factors and the scale. Each half of the span has half of each.
Block read_q6_block(const uint8_t* span, int index) {
  Block block{};
  std::memcpy(block.scales, span + 208, 2);
  const uint8_t *nibbles = span + index / 4 * 64 + index % 2 * kBlock, *pairs = span + 128 + index / 4 * kBlock;
  for (int i = 0; i < kBlock; ++i)
    block.codes[i] = (nibbles[i] >> index % 4 / 2 * 4 & 0x0F) | (pairs[i] >> index % 4 * 2 & 3) << 4;
  return block;
}

// Q2_K: 16 bytes of factors, 64 of pairs of bits, the scale and the negated minimum.
// Q3_K: 32 bytes of third bits, 64 of pairs, 12 of factors and the scale. Each half of a span has half of the pairs.
Block read_narrow_block(Format format, const uint8_t* span, int index) {
  Block block{};
  int third = format == Format::q3_k;
  std::memcpy(block.scales, span + (third ? 108 : 80), third ? 2 : 4);
  const uint8_t* pairs = span + (third ? 32 : 16) + index / 4 * kBlock;
  for (int i = 0; i < kBlock; ++i) block.codes[i] = (pairs[i] >> index % 4 * 2 & 3) | (span[i] >> index & third) << 2;
  return block;
}

// The scale, 6 bytes of factors, and each block's nibbles as in Q4_0.
Block read_iq4_block(const uint8_t* span, int index) {
  Block block = read_block(Format::q4, span + 6 + index * kBlock / 2);
  std::memcpy(block.scales, span, 2);
  return block;
}

Block read_any_block(Format format, const uint8_t* unit, int index) {
  if (!has_spans(format)) return read_block(format, unit);
  if (format == Format::q6_k) return read_q6_block(unit, index);
  if (format == Format::iq4_xs) return read_iq4_block(unit, index);
  return has_halves(format) ? read_narrow_block(format, unit, index) : read_k_block(format, unit, index);
}

void write_block(Format format, const Block& block, const IntegerBlock& out, int lane) {
  constexpr uint32_t kEachByte = 0x01010101;
  uint32_t quads[kBlock / 4], planes[9] = {};  // little-endian, like every CPU that this runs on
  std::memcpy(quads, block.codes, kBlock);
  for (int quad = 0; quad < kBlock / 4; ++quad) {
    planes[low_plane(format, quad)] |= (quads[quad] & low_mask(format) * kEachByte) << low_shift(format, quad);
    planes[high_plane(format, quad)] |= (quads[quad] >> low_bits(format) & high_mask(format) * kEachByte)
                                        << high_shift(format, quad);
  }
  for (int plane = 0; plane < code_bits(format); ++plane)
    std::memcpy(out.codes + plane * out.plane + lane * 4, &planes[plane], 4);
  if (format == Format::mxfp4)  // its table holds twice the values
    reinterpret_cast<Power*>(out.scales)[lane].exponent = std::max<int>(block.scales[0].bits - 1, 0);
  for (int i = 0; i < scale_count(format) / kPanel; ++i) out.scales[i * kPanel + lane] = block.scales[i];
}

void copy_factors(Format format, const uint8_t* span, const IntegerBlock& out, int lane) {
  uint32_t lines[4] = {};
  auto* bytes = reinterpret_cast<int8_t*>(lines);
  if (format == Format::q6_k || format == Format::q2_k) {
    std::memcpy(lines, span + (format == Format::q6_k ? 192 : 0), sizeof lines);
  } else if (format == Format::q3_k) {  // 32 more than each, as a nibble and a pair of bits
    for (int i = 0; i < 2 * kSpan; ++i)
      bytes[i] = ((span[96 + i % 8] >> i / 8 * 4 & 0x0F) | (span[104 + i % 4] >> i / 4 * 2 & 3) << 4) - 32;
  } else if (format == Format::iq4_xs) {  // likewise
    for (int i = 0; i < kSpan; ++i)
      bytes[i] = ((span[4 + i / 2] >> i % 2 * 4 & 0x0F) | (span[2 + i / 4] >> i % 4 * 2 & 3) << 4) - 32;
  } else {
    // GGUF has the first four of each kind in six bits, under the top bits of the other four, and then their nibbles.
    uint32_t words[3];
    std::memcpy(words, span + 4, sizeof words);
    for (int kind = 0; kind < 2; ++kind) {
      lines[2 * kind] = words[kind] & 0x3F3F3F3F;
      lines[2 * kind + 1] = (words[2] >> 4 * kind & 0x0F0F0F0F) | (words[kind] >> 2 & 0x30303030);
    }
    for (int line = 0; line < 3; ++line) lines[line] |= lines[3] << (6 - 2 * line) & 0xC0C0C0C0;
  }
  for (int line = 0; line < factor_bytes(format) / kCacheLine; ++line)
    std::memcpy(out.factors + line * kCacheLine + lane * 4, &lines[line], 4);
}

bool is_finite(Half value) { return (value.bits & 0x7C00) != 0x7C00; }

}  // namespace

size_t gguf_row_bytes(Format format, int inputs) {
  int unit = blocks_per_scale(format) * kBlock;
  return inputs % unit ? 0 : size_t(inputs / unit) * unit_bytes(format);
}

bool repack_panel(const uint8_t* rows, const Matrix& matrix, int panel) {
  Format format = matrix.format;
  size_t row_bytes = gguf_row_bytes(format, matrix.inputs);
  int lanes = std::min(kPanel, matrix.outputs - panel * kPanel);
  for (int index = 0; index < matrix.inputs / kBlock; ++index) {
    IntegerBlock out = integer_block(matrix, first_block(matrix, panel) + index);
    const uint8_t* unit = rows + index / blocks_per_scale(format) * unit_bytes(format);
    for (int lane = 0; lane < lanes; ++lane) {
      const uint8_t* bytes = unit + lane * row_bytes;
      Block block = read_any_block(format, bytes, index % kSpan);
      if (format == Format::mxfp4 ? bytes[0] == 0xFF : !std::ranges::all_of(block.scales, is_finite)) return false;
      write_block(format, block, out, lane);
      if (has_spans(format) && index % kSpan == 0) copy_factors(format, bytes, out, lane);
    }
  }
  return true;
}

}  // namespace forerun
