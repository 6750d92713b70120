// Streams of bits, lowest first, and the code for numbers that docs/internals/codec.md describes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace p2psync::codec {

constexpr unsigned kNumberBits = 32;

inline unsigned bit_length(uint32_t number) {
  return 63 - static_cast<unsigned>(__builtin_clzll(uint64_t{number} << 1 | 1));
}

inline uint64_t low_bits(uint64_t value, unsigned count) {
  return value & ((uint64_t{1} << count) - 1);
}

// A number is written as its excess in unary, then its payload.
struct Code {
  Code(unsigned length, unsigned order)
      : excess(std::max(length, order) - order), payload(std::max(length, order + 1) - 1) {}

  unsigned size() const { return excess + 1 + payload; }

  unsigned excess;   // the bits by which it is longer than the order
  unsigned payload;  // how many of its low bits follow; the top bit goes without saying if there is an excess
};

// Finds the order that writes a set of numbers in the fewest bits.
class OrderChooser {
 public:
  void add(uint32_t number) { ++lengths_[bit_length(number)]; }

  unsigned best() const {
    unsigned best = 0;
    uint64_t least = cost(0);
    for (unsigned order = 1; order <= std::min(longest(), kNumberBits - 1); ++order) {
      const uint64_t bits = cost(order);
      if (bits < least) best = order, least = bits;
    }
    return best;
  }

  uint64_t cost(unsigned order) const {
    uint64_t bits = 0;
    for (unsigned length = 0, last = longest(); length <= last; ++length) {
      bits += uint64_t{lengths_[length]} * Code(length, order).size();
    }
    return bits;
  }

  uint64_t count() const { return std::accumulate(lengths_.begin(), lengths_.end(), uint64_t{0}); }

  // The bits of the greatest number.
  unsigned longest() const {
    unsigned length = kNumberBits;
    while (length > 0 && !lengths_[length]) --length;
    return length;
  }

 private:
  std::array<uint32_t, kNumberBits + 1> lengths_{};
};

class BitWriter {
 public:
  BitWriter(uint8_t* bytes, size_t capacity) : bytes_(bytes), capacity_(capacity) {}

  // At most 56 bits.
  void write(uint64_t value, unsigned count) {
    pending_ |= value << pending_count_;
    pending_count_ += count;
    if (whole_bytes_ + sizeof pending_ <= capacity_)
      std::memcpy(bytes_ + whole_bytes_, &pending_, sizeof pending_);
    whole_bytes_ += pending_count_ / 8;
    pending_ >>= pending_count_ / 8 * 8;
    pending_count_ %= 8;
  }

  void write_number(uint32_t number, unsigned order) {
    const Code code(bit_length(number), order);
    write(uint64_t{1} << code.excess, code.excess + 1);
    write(low_bits(number, code.payload), code.payload);
  }

  // Whether everything was stored, which takes a word of room to spare.
  bool fits() const { return whole_bytes_ + sizeof pending_ <= capacity_; }
  size_t size() const { return whole_bytes_ + (pending_count_ > 0); }

 private:
  uint8_t* bytes_;
  size_t capacity_;
  size_t whole_bytes_ = 0;
  uint64_t pending_ = 0;
  unsigned pending_count_ = 0;
};

// Reads zeros beyond the end.
class BitReader {
 public:
  BitReader(const uint8_t* bytes, size_t size) : bytes_(bytes), size_(size) {}

  // At most 56 bits.
  uint64_t read(unsigned count) {
    const uint64_t value = low_bits(peek(), count);
    position_ += count;
    return value;
  }

  // `order` must be below kNumberBits.
  uint64_t read_number(unsigned order) {
    const auto excess = static_cast<unsigned>(__builtin_ctzll(peek() | uint64_t{1} << 63));
    if (order + excess > kNumberBits) throw std::invalid_argument("a number is too long or cut short");
    position_ += excess + 1;
    const unsigned has_top_bit = excess > 0, payload = order + excess - has_top_bit;
    return uint64_t{has_top_bit} << payload | read(payload);
  }

  // Whether all that is left is zeros to fill the last byte.
  bool at_end() const { return (position_ + 7) / 8 == size_ && peek() == 0; }

  void skip(unsigned count) { position_ += count; }

  // At least the next 57 bits.
  uint64_t peek() const {
    const size_t first = position_ / 8;
    uint64_t word = 0;
    if (first + sizeof word <= size_) {
      std::memcpy(&word, bytes_ + first, sizeof word);
    } else {
      for (size_t i = first; i < size_; ++i) word |= uint64_t{bytes_[i]} << 8 * (i - first);
    }
    return word >> position_ % 8;
  }

 private:
  const uint8_t* bytes_;
  size_t size_;
  size_t position_ = 0;
};

}  // namespace p2psync::codec
