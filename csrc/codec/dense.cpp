#include "codec/dense.h"

#include <memory>
#include <utility>

#include "codec/bits.h"
#include "codec/prefix_code.h"

namespace p2psync::codec {
namespace {

constexpr unsigned kGroupCountBits = 5, kExponentBits = 8, kBucketBits = 7, kLengthBits = 4;
constexpr size_t kMaxGroups = 1 << kGroupCountBits, kExponents = 1 << kExponentBits;
// A group's code takes about 400 bits, which fewer elements would not earn back.
constexpr size_t kLeastGroup = 2048;
constexpr size_t kSampleSize = 4096;

// A difference's top two bits are its kind: up, down with a change of sign, up with one, or down. The
// logarithm of the rest, to a quarter, is its bucket. Kind and bucket are its symbol, and leave a tail of
// bits.
constexpr uint32_t kKinds = 4;
constexpr unsigned kSymbolBits = 9;

template <size_t Width>
constexpr size_t kSymbols = kKinds * (4 * (8 * Width - 5) + 8);

constexpr unsigned tail_of(size_t symbol) {
  return std::max<unsigned>(static_cast<unsigned>(symbol / kKinds / 4), 1) - 1;
}

template <size_t Width>
uint32_t symbol_of(uint32_t difference) {
  constexpr unsigned kRest = 8 * Width - 2;
  const uint32_t kind = difference >> kRest & 3, size = (difference ^ -(kind & 1)) & ((1u << kRest) - 1);
  const unsigned tail = 29 - static_cast<unsigned>(__builtin_clz(size | 4));
  return (4 * tail + (size >> tail)) * kKinds + kind;
}

// The difference that has this symbol and a tail of zeros.
template <size_t Width>
uint32_t start_of(uint32_t symbol) {
  constexpr unsigned kRest = 8 * Width - 2;
  const uint32_t kind = symbol % kKinds, tail = tail_of(symbol), top = symbol / kKinds - 4 * tail;
  return kind << kRest | ((top ^ -(kind & 1)) << tail & ((1u << kRest) - 1));
}

// The eight bits after the sign. For fp16 they reach into the mantissa, which does no harm.
template <size_t Width>
uint8_t exponent_of(uint64_t value) {
  return static_cast<uint8_t>(value >> (8 * Width - 9));
}

// Each group's highest exponent. Neighbours share a group until it has its share of a sample.
template <size_t Width>
std::vector<uint8_t> choose_groups(const uint8_t* base, size_t count) {
  std::array<size_t, kExponents> seen{};
  const size_t stride = count / kSampleSize | 1;
  for (size_t i = 0; i < count; i += stride) {
    seen[exponent_of<Width>(element<Width>(base, i))] += std::min(stride, count - i);
  }
  const size_t least = std::max(kLeastGroup, count / kMaxGroups + 1);
  std::vector<uint8_t> highest;
  for (size_t exponent = 0, members = 0, left = count; (left -= seen[exponent]) >= kLeastGroup; ++exponent) {
    if ((members += seen[exponent]) < least) continue;
    highest.push_back(static_cast<uint8_t>(exponent));
    members = 0;
  }
  highest.push_back(kExponents - 1);
  return highest;
}

void write_lengths(const Lengths& lengths, BitWriter& writer) {
  for (size_t kind = 0; kind < kKinds; ++kind) {
    size_t first = 0, end = lengths.size() / kKinds;
    while (end > 0 && lengths[(end - 1) * kKinds + kind] == kAbsent) --end;
    while (first < end && lengths[first * kKinds + kind] == kAbsent) ++first;
    writer.write(first, kBucketBits);
    writer.write(end - first, kBucketBits);
    for (; first < end; ++first)
      writer.write(static_cast<uint64_t>(lengths[first * kKinds + kind] + 1), kLengthBits);
  }
}

Lengths read_lengths(size_t symbols, BitReader& reader) {
  Lengths lengths(symbols, kAbsent);
  for (size_t kind = 0; kind < kKinds; ++kind) {
    size_t first = reader.read(kBucketBits);
    const size_t end = first + reader.read(kBucketBits);
    if (end * kKinds > symbols) throw std::invalid_argument("a bucket is wider than its element");
    for (; first < end; ++first)
      lengths[first * kKinds + kind] = static_cast<int>(reader.read(kLengthBits)) - 1;
  }
  return lengths;
}

// How a symbol is written: its code, then the difference's tail.
struct Spelling {
  uint32_t tail_mask;
  uint16_t code;
  uint8_t code_bits, bits;
};

template <size_t Width>
std::optional<size_t> write(size_t count, const uint8_t* chunk, const uint8_t* base, uint8_t* out,
                            size_t capacity) {
  const std::vector<uint8_t> highest = choose_groups<Width>(base, count);
  std::array<uint16_t, kExponents> row_of;
  for (size_t exponent = 0, group = 0; exponent < kExponents; group += exponent++ == highest[group]) {
    row_of[exponent] = static_cast<uint16_t>(group * kSymbols<Width>);
  }

  // Each element's group and symbol.
  const std::unique_ptr<uint16_t[]> cells(new uint16_t[count]);
  std::vector<uint32_t> counts(highest.size() * kSymbols<Width>);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t old = element<Width>(base, i);
    const uint32_t symbol = symbol_of<Width>(static_cast<uint32_t>(element<Width>(chunk, i) - old));
    ++counts[cells[i] = static_cast<uint16_t>(row_of[exponent_of<Width>(old)] + symbol)];
  }

  BitWriter header(out, capacity);
  header.write(highest.size() - 1, kGroupCountBits);
  std::vector<Spelling> spellings(counts.size());
  uint64_t total_bits = 0;
  for (size_t group = 0; group < highest.size(); ++group) {
    const size_t row = group * kSymbols<Width>;
    counts[row] += std::all_of(&counts[row], &counts[row] + kSymbols<Width>, std::logical_not<>());
    const Lengths lengths = choose_lengths(&counts[row], kSymbols<Width>);
    header.write(highest[group], kExponentBits);
    write_lengths(lengths, header);
    for_each_code(lengths, [&](size_t symbol, uint32_t code) {
      const auto length = static_cast<uint8_t>(lengths[symbol]);
      const auto bits = static_cast<uint8_t>(length + tail_of(symbol));
      spellings[row + symbol] = {(1u << tail_of(symbol)) - 1, static_cast<uint16_t>(code), length, bits};
      total_bits += uint64_t{counts[row + symbol]} * bits;
    });
  }
  if (header.size() + total_bits / 8 > capacity) return std::nullopt;

  BitWriter writer = header;  // whose address nobody has, so that it can stay in registers
  const auto spell = [table = spellings.data(), cell = cells.get(), chunk, base](size_t i, unsigned& bits) {
    const Spelling it = table[cell[i]];
    const uint64_t tail = (element<Width>(chunk, i) - element<Width>(base, i)) & it.tail_mask;
    return (it.code | tail << it.code_bits) << std::exchange(bits, bits + it.bits);
  };
  size_t i = 0;
  for (; Width == 2 && i + 1 < count; i += 2) {
    unsigned bits = 0;
    const uint64_t first = spell(i, bits), second = spell(i + 1, bits);
    writer.write(first | second, bits);
  }
  for (; i < count; ++i) {
    unsigned bits = 0;
    const uint64_t only = spell(i, bits);
    writer.write(only, bits);
  }
  return writer.fits() ? std::optional(writer.size()) : std::nullopt;
}

template <size_t Width>
void apply(size_t count, BitReader header, const uint8_t* base, uint8_t* chunk) {
  // By the next bits of the stream: the symbol, and above it the bits that its code and tail take.
  const size_t groups = header.read(kGroupCountBits) + 1;
  const std::unique_ptr<uint16_t[]> tables(new uint16_t[groups << kLongestCode]);
  std::array<const uint16_t*, kExponents> table_of;
  size_t exponent = 0;
  for (size_t group = 0; group < groups; ++group) {
    uint16_t* const table = &tables[group << kLongestCode];
    const size_t highest = header.read(kExponentBits);
    if (highest < exponent) throw std::invalid_argument("the exponents are out of order");
    while (exponent <= highest) table_of[exponent++] = table;
    const Lengths lengths = read_lengths(kSymbols<Width>, header);
    for_each_code(lengths, [&](size_t symbol, uint32_t code) {
      const auto entry = static_cast<uint16_t>(symbol | (lengths[symbol] + tail_of(symbol)) << kSymbolBits);
      for (size_t at = code; at < 1 << kLongestCode; at += size_t{1} << lengths[symbol]) table[at] = entry;
    });
  }
  if (exponent != kExponents) throw std::invalid_argument("an exponent has no group");

  struct Meaning {
    uint32_t start, tail_mask, tail_bits;
  } meanings[kSymbols<Width>];
  for (uint32_t symbol = 0; symbol < kSymbols<Width>; ++symbol) {
    meanings[symbol] = {start_of<Width>(symbol), (1u << tail_of(symbol)) - 1, tail_of(symbol)};
  }

  BitReader reader = header;
  const auto take = [&](size_t i, uint64_t window) {
    const uint64_t old = element<Width>(base, i);
    const unsigned entry = table_of[exponent_of<Width>(old)][low_bits(window, kLongestCode)];
    const unsigned bits = entry >> kSymbolBits;
    const Meaning it = meanings[low_bits(entry, kSymbolBits)];
    const uint64_t value = old + it.start + (window >> (bits - it.tail_bits) & it.tail_mask);
    std::memcpy(chunk + i * Width, &value, Width);
    return bits;
  };
  size_t i = 0;
  for (; Width == 2 && i + 1 < count; i += 2) {
    const uint64_t window = reader.peek();
    const unsigned first = take(i, window);
    reader.skip(first + take(i + 1, window >> first));
  }
  for (; i < count; ++i) reader.skip(take(i, reader.peek()));
  if (!reader.at_end()) throw std::invalid_argument("the differences do not end with the chunk");
}

}  // namespace

std::optional<size_t> write_dense(Shape shape, const uint8_t* chunk, const uint8_t* base, uint8_t* out,
                                  size_t capacity) {
  return (shape.width == 2 ? write<2> : write<4>)(shape.count, chunk, base, out, capacity);
}

void apply_dense(Shape shape, const uint8_t* differences, size_t size, const uint8_t* base, uint8_t* chunk) {
  (shape.width == 2 ? apply<2> : apply<4>)(shape.count, BitReader(differences, size), base, chunk);
}

}  // namespace p2psync::codec
