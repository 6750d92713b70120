// How each dtype lies in memory, and the wider type that it is computed in.
//
// Choices are made with masks, so that loops over these functions are vectorised. Every NaN is stored as the
// same bits, since processors differ in which one an operation gives.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace p2psync::fold {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Bits>
Bits choose(bool condition, Bits yes, Bits no) {
  const Bits mask = Bits{0} - condition;
  return (yes & mask) | (no & ~mask);
}

// An integer, float32 or float64, which is computed as it is.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static Wide widen(Stored value) { return value; }
  static Stored narrow(Wide value) {
    if constexpr (std::is_floating_point_v<T>)
      return value != value ? std::numeric_limits<T>::quiet_NaN() : value;
    return value;
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static Wide widen(Stored value) { return bit_cast<float>(uint32_t{value} << 16); }
  static Stored narrow(Wide value) {
    const auto bits = bit_cast<uint32_t>(value);
    return static_cast<Stored>(choose(value != value, 0x7fc0u, (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
  }
};

// Which of a small float's patterns are no numbers.
enum class Specials {
  kIeee,      // the highest exponent
  kFinite,    // all ones, of either sign, is NaN
  kUnsigned,  // negative zero is NaN
};

// Rounds to the nearest, and ties to even. A result that is too large is infinite, or NaN if the format has
// no infinity.
template <class Bits, uint32_t kMantissa, uint32_t kBias, Specials kSpecials>
struct SmallFloat {
  using Stored = Bits;
  using Wide = float;

  static constexpr uint32_t kSignAt = 8 * sizeof(Bits) - 1, kSign = 1u << kSignAt, kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127 - kBias) << 23, kLeastNormal = kRebias + (1u << 23);
  static constexpr uint32_t kNan = kSpecials == Specials::kUnsigned ? kSign : kSign - 1;
  static constexpr uint32_t kTooLarge = kSpecials == Specials::kIeee ? kSign - (1u << kMantissa) : kNan;

  static Wide widen(Stored value) {
    const uint32_t size = value & (kSign - 1), normal = (size << kShift) + kRebias;
    const float subnormal = bit_cast<float>(normal + (1u << 23)) - bit_cast<float>(kLeastNormal);
    uint32_t bits = choose(size < (1u << kMantissa), bit_cast<uint32_t>(subnormal), normal);
    if constexpr (kSpecials == Specials::kIeee) bits |= choose(size >= kTooLarge, 0x7f800000u, 0u);
    if constexpr (kSpecials == Specials::kFinite) bits |= choose(size == kNan, 0x7fc00000u, 0u);
    if constexpr (kSpecials == Specials::kUnsigned) bits |= choose(value == kNan, 0x7fc00000u, 0u);
    return bit_cast<float>(bits | (value & kSign) << (31 - kSignAt));
  }

  static Stored narrow(Wide value) {
    const uint32_t bits = bit_cast<uint32_t>(value), size = bits & 0x7fffffff;
    // Beside this number, a float32's last place is a subnormal's. So the addition does the rounding.
    constexpr uint32_t kAnchor = kLeastNormal + (kShift << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + bit_cast<float>(kAnchor)) - kAnchor;
    const uint32_t normal = (size - kRebias + (1u << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    const uint32_t rounded = choose(size < kLeastNormal, subnormal, normal);
    const bool is_too_large = rounded >= kTooLarge;
    const bool is_nan = kSpecials == Specials::kIeee ? size > 0x7f800000 : is_too_large;
    const uint32_t sign = choose(kSpecials == Specials::kUnsigned && rounded == 0, 0u, bits >> 31 << kSignAt);
    return static_cast<Stored>(choose(is_nan, kNan, sign | choose(is_too_large, kTooLarge, rounded)));
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, Specials::kIeee>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E4M3Fn = SmallFloat<uint8_t, 3, 7, Specials::kFinite>;
using Float8E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Specials::kUnsigned>;
using Float8E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Specials::kUnsigned>;

// A power of two, with no sign and no zero. Halves round up.
struct Float8E8M0 {
  using Stored = uint8_t;
  using Wide = float;
  static Wide widen(Stored value) {
    return bit_cast<float>(uint32_t{value} << 23 | choose(value == 0 || value == 0xff, 1u << 22, 0u));
  }
  static Stored narrow(Wide value) {
    const uint32_t size = bit_cast<uint32_t>(value) & 0x7fffffff;
    return static_cast<Stored>(
        choose(size >= 0x7f800000, 0xffu, (size + (1u << 22) - (size < 1u << 23)) >> 23));
  }
};

}  // namespace p2psync::fold
