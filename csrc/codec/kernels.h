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

// What becomes of an element before it is split into planes.
enum class Transform : uint8_t {
  kXor,       // with the base's, if there is one
  kRotate,    // the same, then its top 16 bits one to the left: the sign leaves the exponent's byte
  kSubtract,  // less the base's, folded
};

struct Shape {
  size_t count;  // of elements
  size_t width;  // of each, in bytes: 1, 2, 4 or 8
  Transform transform;
};

// Plane p holds byte p of every element.
using Planes = std::array<uint8_t*, kMaxWidth>;
using ConstPlanes = std::array<const uint8_t*, kMaxWidth>;

struct Range {
  uint8_t low, high;  // both included
};

// No pointer needs to be aligned. `base` may be null, except to subtract it.
struct Kernels {
  void (*split)(Shape shape, const uint8_t* chunk, const uint8_t* base, Planes planes);
  void (*join)(Shape shape, ConstPlanes planes, const uint8_t* base, uint8_t* chunk);
  // Sets bit i % 64 of word i / 64 if element i differs from the base's, and clears the other bits.
  void (*compare)(Shape shape, const uint8_t* chunk, const uint8_t* base, uint64_t* changed);
  // The same for the bytes that are in `range`. Each of `before`, which is one longer than `matched` and
  // whose first is given, is the last plus the bits set in the word between them.
  void (*match)(const uint8_t* bytes, size_t count, Range range, uint64_t* matched, uint32_t* before);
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

// Turns the differences 0, -1, 1, -2... which wrap at the width, into 0, 1, 2, 3...
template <size_t Width>
uint64_t fold(uint64_t difference) {
  const uint64_t negative = difference >> (8 * Width - 1) & 1;
  return (difference << 1 ^ -negative) & ~uint64_t{0} >> (64 - 8 * Width);
}

inline uint64_t unfold(uint64_t folded) {
  return folded >> 1 ^ -(folded & 1);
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
