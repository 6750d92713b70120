// The loops that touch every byte of a chunk, once in plain C++ and once for each vector unit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace p2psync::codec {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the encoded format is little-endian");

constexpr size_t kMaxWidth = 8;

struct Shape {
  size_t count;  // of elements
  size_t width;  // of each, in bytes: 1, 2, 4 or 8
  bool rotate;   // an element's top 16 bits one to the left, which moves the sign out of the exponent's byte
};

// Plane p holds byte p of every element.
using Planes = std::array<uint8_t*, kMaxWidth>;
using ConstPlanes = std::array<const uint8_t*, kMaxWidth>;

// No pointer needs to be aligned. With a `base`, the planes are those of the chunk XOR the base.
struct Kernels {
  void (*split)(Shape shape, const uint8_t* chunk, const uint8_t* base, Planes planes);
  void (*join)(Shape shape, ConstPlanes planes, const uint8_t* base, uint8_t* chunk);
  // Sets bit i % 64 of word i / 64 if element i differs from the base's, and clears the other bits.
  void (*compare)(Shape shape, const uint8_t* chunk, const uint8_t* base, uint64_t* changed);
};

extern const Kernels kPortable;

// The fastest that this CPU can run.
const Kernels& best_kernels();

template <size_t Width>
uint64_t element(const uint8_t* elements, size_t index) {
  uint64_t value = 0;
  std::memcpy(&value, elements + index * Width, Width);
  return value;
}

// Calls `work` with the width as a compile-time constant.
template <class Work>
void with_width(size_t width, Work&& work) {
  switch (width) {
    case 1:
      return work(std::integral_constant<size_t, 1>());
    case 2:
      return work(std::integral_constant<size_t, 2>());
    case 4:
      return work(std::integral_constant<size_t, 4>());
    default:
      return work(std::integral_constant<size_t, 8>());
  }
}

}  // namespace p2psync::codec
