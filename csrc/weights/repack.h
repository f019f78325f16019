// From GGUF's quantised rows to panels. Codes and scales are moved, and nothing is rounded.
#pragma once

#include "weights/formats.h"

namespace forerun {

// What a row takes in a GGUF file; 0 if GGUF has no such format, or no such row in it.
size_t gguf_row_bytes(Format format, int inputs);

// `rows` are the panel's own, and the matrix starts as zeros. Returns false if a scale is not finite.
bool repack_panel(const uint8_t* rows, const Matrix& matrix, int panel);

}  // namespace forerun
