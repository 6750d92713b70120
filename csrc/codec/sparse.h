// The sparse deltas: for each changed element, the gap before it and its difference from the base.
#pragma once

#include <optional>

#include "codec/kernels.h"

namespace p2psync::codec {

constexpr size_t kMaxSparseWidth = 4;

struct Written {
  size_t size;
  bool by_exponent;
};

// Codes by exponent if that is allowed, which needs a width of 2 or 4, and is shorter. Returns nothing if
// `capacity` is too little. There must be under 2^32 elements.
std::optional<Written> write_changes(const Kernels& kernels, Shape shape, bool allow_by_exponent,
                                     const uint8_t* chunk, const uint8_t* base, uint8_t* changes,
                                     size_t capacity);

// Throws std::invalid_argument if the changes are malformed.
void apply_changes(const Kernels& kernels, Shape shape, bool by_exponent, const uint8_t* changes, size_t size,
                   const uint8_t* base, uint8_t* chunk);

}  // namespace p2psync::codec
