// The delta for floats that have nearly all changed, as in a fine-tune. Training moves every weight by a
// similar amount, which is many units in the last place of a small weight and few of a large one. Both ends
// know the base's exponents, so each group of exponents gets a Huffman code of its own.
#pragma once

#include <optional>

#include "codec/kernels.h"

namespace p2psync::codec {

// The width is 2 or 4. Returns the size, or nothing if it does not fit with a word to spare.
std::optional<size_t> write_dense(Shape shape, const uint8_t* chunk, const uint8_t* base, uint8_t* out,
                                  size_t capacity);

// Throws std::invalid_argument if the differences are malformed.
void apply_dense(Shape shape, const uint8_t* differences, size_t size, const uint8_t* base, uint8_t* chunk);

}  // namespace p2psync::codec
