#include "codec/sparse.h"

#include "codec/by_exponent.h"

namespace p2psync::codec {
namespace {

constexpr unsigned kOrderBits = 8;
constexpr unsigned kCountBits = 32;

// Coding by exponent reads every element once more at each end, which fewer changes than this do not repay.
constexpr uint64_t kFewestByExponent = 256;
// It also lists the changes in memory, so it leaves alone chunks that only a misleading sample calls sparse.
constexpr uint64_t kOneChangeIn = 3;

// A bit for each element, as Kernels::compare sets them.
using Changed = std::vector<uint64_t>;

template <size_t Width, class Visit>
void for_each_change(const Changed& changed, const uint8_t* chunk, const uint8_t* base, Visit&& visit) {
  size_t next = 0;
  for (size_t word = 0; word < changed.size(); ++word) {
    for (uint64_t bits = changed[word]; bits; bits &= bits - 1) {
      const size_t i = 64 * word + static_cast<size_t>(__builtin_ctzll(bits));
      visit(static_cast<uint32_t>(i), static_cast<uint32_t>(i - next), rank_of<Width>(chunk, base, i));
      next = i + 1;
    }
  }
}

template <size_t Width>
std::optional<Written> write(const Kernels& kernels, Shape shape, bool allow_by_exponent,
                             const uint8_t* chunk, const uint8_t* base, BitWriter writer) {
  const auto finish = [](const BitWriter& done, bool by_exponent) {
    return done.fits() ? std::optional(Written{done.size(), by_exponent}) : std::nullopt;
  };
  Changed changed((shape.count + 63) / 64);
  kernels.compare(shape, chunk, base, changed.data());
  OrderChooser gaps, ranks;
  std::vector<Change> listed;
  const size_t most_listed = allow_by_exponent ? shape.count / kOneChangeIn : 0;
  listed.reserve(most_listed);  // only what is used becomes resident
  for_each_change<Width>(changed, chunk, base, [&](uint32_t index, uint32_t gap, uint32_t rank) {
    gaps.add(gap);
    ranks.add(rank);
    if (listed.size() < most_listed) listed.push_back({index, rank});
  });
  const uint64_t count = gaps.count();
  const unsigned gap_order = gaps.best(), rank_order = ranks.best();
  if (count >= kFewestByExponent && count == listed.size()) {
    const uint64_t bits = 2 * kOrderBits + kCountBits + gaps.cost(gap_order) + ranks.cost(rank_order);
    if (BitWriter other = writer; write_by_exponent(kernels, shape, base, listed, bits, other))
      return finish(other, true);
  }
  writer.write(gap_order, kOrderBits);
  writer.write(rank_order, kOrderBits);
  writer.write(count, kCountBits);
  for_each_change<Width>(changed, chunk, base, [&](uint32_t, uint32_t gap, uint32_t rank) {
    writer.write_number(gap, gap_order);
    writer.write_number(rank, rank_order);
  });
  return finish(writer, false);
}

template <size_t Width>
BitReader apply(const Kernels&, Shape shape, BitReader reader, uint8_t* chunk) {
  const auto gap_order = static_cast<unsigned>(reader.read(kOrderBits));
  const auto rank_order = static_cast<unsigned>(reader.read(kOrderBits));
  if (std::max(gap_order, rank_order) >= kNumberBits) throw std::invalid_argument("an order is too high");
  uint64_t i = 0;
  for (uint64_t left = reader.read(kCountBits); left > 0; --left, ++i) {
    i += reader.read_number(gap_order);
    if (i >= shape.count) throw std::invalid_argument("a change lies beyond the chunk");
    apply_rank<Width>(chunk, i, reader.read_number(rank_order));
  }
  return reader;
}

}  // namespace

std::optional<Written> write_changes(const Kernels& kernels, Shape shape, bool allow_by_exponent,
                                     const uint8_t* chunk, const uint8_t* base, uint8_t* changes,
                                     size_t capacity) {
  const auto function = shape.width == 1 ? write<1> : shape.width == 2 ? write<2> : write<4>;
  return function(kernels, shape, allow_by_exponent, chunk, base, BitWriter(changes, capacity));
}

void apply_changes(const Kernels& kernels, Shape shape, bool by_exponent, const uint8_t* changes, size_t size,
                   const uint8_t* base, uint8_t* chunk) {
  std::copy_n(base, shape.count * shape.width, chunk);
  const auto in_order = shape.width == 1 ? apply<1> : shape.width == 2 ? apply<2> : apply<4>;
  const auto function = by_exponent ? apply_by_exponent : in_order;
  if (!function(kernels, shape, BitReader(changes, size), chunk).at_end()) {
    throw std::invalid_argument("the changes do not end where the data does");
  }
}

}  // namespace p2psync::codec
