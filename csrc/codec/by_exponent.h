// The sparse delta that is coded given the base's exponents. One optimizer step moves every weight by a
// similar amount, so small weights change often and far, and large ones seldom and by one. Both ends know
// which are which, so each group of exponents gets gaps and codes of its own.
#pragma once

#include <vector>

#include "codec/changes.h"

namespace p2psync::codec {

// Writes nothing and returns false unless it would take fewer bits than `to_beat`. The width is 2 or 4, and
// there is at least one change.
bool write_by_exponent(const Kernels& kernels, Shape shape, const uint8_t* base,
                       const std::vector<Change>& changes, uint64_t to_beat, BitWriter& writer);

// `chunk` holds the base. Returns the reader, moved on. Throws std::invalid_argument if the changes are
// malformed.
BitReader apply_by_exponent(const Kernels& kernels, Shape shape, BitReader reader, uint8_t* chunk);

}  // namespace p2psync::codec
