#include <algorithm>
#include <cstring>

#include "codec/kernels.h"

namespace p2psync::codec {
namespace {

template <size_t Width>
uint64_t rotate_top_left(uint64_t value, unsigned bits) {
  constexpr size_t kShift = Width > 1 ? 8 * Width - 16 : 0;
  const uint64_t top = value >> kShift;
  const uint64_t rotated = (top << bits | top >> (16 - bits)) & 0xffff;
  return value ^ (top ^ rotated) << kShift;
}

void split(Shape shape, const uint8_t* chunk, const uint8_t* base, Planes planes) {
  with_width(shape.width, [=](auto width) {
    for (size_t i = 0; i < shape.count; ++i) {
      uint64_t value = element<width>(chunk, i);
      if (base) value ^= element<width>(base, i);
      if (shape.rotate) value = rotate_top_left<width>(value, 1);
#pragma GCC unroll 8
      for (size_t p = 0; p < width.value; ++p) planes[p][i] = static_cast<uint8_t>(value >> 8 * p);
    }
  });
}

void join(Shape shape, ConstPlanes planes, const uint8_t* base, uint8_t* chunk) {
  with_width(shape.width, [=](auto width) {
    for (size_t i = 0; i < shape.count; ++i) {
      uint64_t value = 0;
#pragma GCC unroll 8
      for (size_t p = 0; p < width.value; ++p) value |= uint64_t{planes[p][i]} << 8 * p;
      if (shape.rotate) value = rotate_top_left<width>(value, 15);
      if (base) value ^= element<width>(base, i);
      std::memcpy(chunk + i * width, &value, width);
    }
  });
}

void compare(Shape shape, const uint8_t* chunk, const uint8_t* base, uint64_t* changed) {
  with_width(shape.width, [=](auto width) {
    for (size_t first = 0; first < shape.count; first += 64) {
      uint64_t word = 0;
      for (size_t i = first; i < std::min(first + 64, shape.count); ++i) {
        word |= uint64_t{element<width>(chunk, i) != element<width>(base, i)} << (i - first);
      }
      changed[first / 64] = word;
    }
  });
}

}  // namespace

const Kernels kPortable = {split, join, compare};

}  // namespace p2psync::codec
