#include "weights/repack.h"

#include <algorithm>
#include <cstring>

namespace forerun {
namespace {

// The bytes of what shares a float16 scale: a block, or a span in the K formats.
int unit_bytes(Format format) {
  switch (format) {
    case Format::q4: return 18;
    case Format::q4_1: return 20;
    case Format::q5_0: return 22;
    case Format::q5_1: return 24;
    case Format::q8_0: return 34;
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
  int header = has_minimum(format) ? 4 : 2;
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

void write_block(Format format, const Block& block, const IntegerBlock& out, int lane) {
  uint32_t quads[kBlock / 4], planes[8] = {};  // little-endian, like every CPU that this runs on
  std::memcpy(quads, block.codes, kBlock);
  int bits = code_bits(format);
  for (int quad = 0; quad < kBlock / 4; ++quad) {
    if (bits == 8) {
      planes[quad] = quads[quad];
      continue;
    }
    planes[quad % 4] |= (quads[quad] & 0x0F0F0F0F) << quad / 4 * 4;
    planes[high_plane(format, quad)] |= (quads[quad] >> 4 & 0x03030303) << high_shift(format, quad);
  }
  for (int plane = 0; plane < bits; ++plane) std::memcpy(out.codes + plane * out.plane + lane * 4, &planes[plane], 4);
  for (int i = 0; i < scale_count(format) / kPanel; ++i) out.scales[i * kPanel + lane] = block.scales[i];
}

void copy_factors(Format format, const uint8_t* span, const IntegerBlock& out, int lane) {
  uint32_t lines[4];
  if (has_halves(format)) {
    std::memcpy(lines, span + 192, sizeof lines);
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
      Block block = format == Format::q6_k ? read_q6_block(bytes, index % kSpan)
                    : has_spans(format)    ? read_k_block(format, bytes, index % kSpan)
                                           : read_block(format, bytes);
      if (!std::ranges::all_of(block.scales, is_finite)) return false;
      write_block(format, block, out, lane);
      if (has_spans(format) && index % kSpan == 0) copy_factors(format, bytes, out, lane);
    }
  }
  return true;
}

}  // namespace forerun
