// The sparse delta: for each changed element, the gap before it and its difference from the base.
#pragma once

#include <optional>

#include "codec/kernels.h"

namespace p2psync::codec {

constexpr size_t kMaxSparseWidth = 4;

// Returns the size written, or nothing if `capacity` is too little. There must be under 2^32 elements.
std::optional<size_t> write_changes(const Kernels& kernels, Shape shape, const uint8_t* chunk,
                                    const uint8_t* base, uint8_t* changes, size_t capacity);

// Throws std::invalid_argument if the changes are malformed.
void apply_changes(Shape shape, const uint8_t* changes, size_t size, const uint8_t* base, uint8_t* chunk);

}  // namespace p2psync::codec
