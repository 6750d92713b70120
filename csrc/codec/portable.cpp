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
      const uint64_t old = base ? element<width>(base, i) : 0;
      value = shape.transform == Transform::kSubtract ? fold<width>(value - old) : value ^ old;
      if (shape.transform == Transform::kRotate) value = rotate_top_left<width>(value, 1);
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
      if (shape.transform == Transform::kRotate) value = rotate_top_left<width>(value, 15);
      const uint64_t old = base ? element<width>(base, i) : 0;
      value = shape.transform == Transform::kSubtract ? old + unfold(value) : value ^ old;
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

void match(const uint8_t* bytes, size_t count, Range range, uint64_t* matched, uint32_t* before) {
  const auto span = static_cast<uint8_t>(range.high - range.low);
  for (size_t first = 0; first < count; first += 64, ++before) {
    // A byte for each, in a loop that compilers vectorise. A multiplication then gathers eight to a byte.
    uint8_t flags[64] = {};
    const size_t size = std::min<size_t>(64, count - first);
    size == 64 ? std::memcpy(flags, bytes + first, 64) : std::memcpy(flags, bytes + first, size);
    for (uint8_t& flag : flags) flag = static_cast<uint8_t>(flag - range.low) <= span;
    uint64_t word = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) word |= element<8>(flags, i) * 0x0102040810204080 >> 56 << 8 * i;
    matched[first / 64] = word &= ~uint64_t{0} >> (64 - size);
    before[1] = before[0] + static_cast<uint32_t>(__builtin_popcountll(word));
  }
}

}  // namespace

const Kernels kPortable = {split, join, compare, match};

}  // namespace p2psync::codec
