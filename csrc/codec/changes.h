// What both sparse deltas are made of: the elements that changed, and by how much.
#pragma once

#include "codec/bits.h"
#include "codec/kernels.h"

namespace p2psync::codec {

// Numbers the differences -1, 1, -2, 2... from 0. Floats of one sign are in the same order as their bits, so
// a small step is a small number.
template <size_t Width>
uint32_t rank_of(const uint8_t* chunk, const uint8_t* base, size_t index) {
  return static_cast<uint32_t>(fold<Width>(element<Width>(chunk, index) - element<Width>(base, index)) - 1);
}

template <size_t Width>
void apply_rank(uint8_t* chunk, size_t index, uint64_t rank) {
  if ((rank + 1) >> 8 * Width) throw std::invalid_argument("a difference is wider than its element");
  const uint64_t value = element<Width>(chunk, index) + unfold(rank + 1);
  std::memcpy(chunk + index * Width, &value, Width);
}

struct Change {
  uint32_t place;  // its index, or the gap before it
  uint32_t rank;
};

}  // namespace p2psync::codec
