#include "codec/sparse.h"

#include <vector>

#include "codec/bits.h"

namespace p2psync::codec {
namespace {

constexpr unsigned kOrderBits = 8;
constexpr unsigned kCountBits = 32;

// Numbers the differences -1, 1, -2, 2... from 0. Floats of one sign are in the same order as their bits, so
// a small step is a small number.
template <size_t Width>
uint32_t rank_of(uint64_t difference) {
  const uint64_t negative = difference >> (8 * Width - 1) & 1;
  return static_cast<uint32_t>(low_bits(difference << 1 ^ -negative, 8 * Width) - 1);
}

uint64_t difference_of(uint64_t rank) {
  return (rank + 1) >> 1 ^ -((rank + 1) & 1);
}

template <size_t Width, class Visit>
void for_each_change(const std::vector<uint64_t>& changed, const uint8_t* chunk, const uint8_t* base,
                     Visit&& visit) {
  size_t next = 0;
  for (size_t word = 0; word < changed.size(); ++word) {
    for (uint64_t bits = changed[word]; bits; bits &= bits - 1) {
      const size_t i = 64 * word + static_cast<size_t>(__builtin_ctzll(bits));
      visit(static_cast<uint32_t>(i - next),
            rank_of<Width>(element<Width>(chunk, i) - element<Width>(base, i)));
      next = i + 1;
    }
  }
}

template <size_t Width>
std::optional<size_t> write(const std::vector<uint64_t>& changed, const uint8_t* chunk, const uint8_t* base,
                            BitWriter writer) {
  OrderChooser gaps, ranks;
  uint64_t count = 0;
  for_each_change<Width>(changed, chunk, base, [&](uint32_t gap, uint32_t rank) {
    gaps.add(gap);
    ranks.add(rank);
    ++count;
  });
  const unsigned gap_order = gaps.best(), rank_order = ranks.best();
  writer.write(gap_order, kOrderBits);
  writer.write(rank_order, kOrderBits);
  writer.write(count, kCountBits);
  for_each_change<Width>(changed, chunk, base, [&](uint32_t gap, uint32_t rank) {
    writer.write_number(gap, gap_order);
    writer.write_number(rank, rank_order);
  });
  return writer.fits() ? std::optional(writer.size()) : std::nullopt;
}

template <size_t Width>
void apply(BitReader reader, uint8_t* chunk, size_t elements) {
  const auto gap_order = static_cast<unsigned>(reader.read(kOrderBits));
  const auto rank_order = static_cast<unsigned>(reader.read(kOrderBits));
  if (std::max(gap_order, rank_order) >= kNumberBits) throw std::invalid_argument("an order is too high");
  uint64_t i = 0;
  for (uint64_t left = reader.read(kCountBits); left > 0; --left, ++i) {
    i += reader.read_number(gap_order);
    if (i >= elements) throw std::invalid_argument("a change lies beyond the chunk");
    const uint64_t rank = reader.read_number(rank_order);
    if ((rank + 1) >> 8 * Width) throw std::invalid_argument("a difference is wider than its element");
    const uint64_t value = element<Width>(chunk, i) + difference_of(rank);
    std::memcpy(chunk + i * Width, &value, Width);
  }
  if (!reader.at_end()) throw std::invalid_argument("the changes do not end where the data does");
}

}  // namespace

std::optional<size_t> write_changes(const Kernels& kernels, Shape shape, const uint8_t* chunk,
                                    const uint8_t* base, uint8_t* changes, size_t capacity) {
  std::vector<uint64_t> changed((shape.count + 63) / 64);
  kernels.compare(shape, chunk, base, changed.data());
  const auto function = shape.width == 1 ? write<1> : shape.width == 2 ? write<2> : write<4>;
  return function(changed, chunk, base, BitWriter(changes, capacity));
}

void apply_changes(Shape shape, const uint8_t* changes, size_t size, const uint8_t* base, uint8_t* chunk) {
  std::copy_n(base, shape.count * shape.width, chunk);
  const auto function = shape.width == 1 ? apply<1> : shape.width == 2 ? apply<2> : apply<4>;
  function(BitReader(changes, size), chunk, shape.count);
}

}  // namespace p2psync::codec
