#include "codec/by_exponent.h"

#include <memory>

namespace p2psync::codec {
namespace {

// Each group costs both ends a pass over the exponents.
constexpr size_t kMaxGroups = 16;
constexpr unsigned kGroupCountBits = 4;
constexpr unsigned kExponentBits = 8;
constexpr unsigned kCodeBits = 7;
// The order in which a group's count of changes is written.
constexpr unsigned kCountOrder = 8;

// Below kNumberBits, an order. From there up, plain numbers of 0 to 32 bits, which save the bit that an
// order spends on the length where a group's numbers are all alike.
class GroupCode {
 public:
  explicit GroupCode(BitReader& reader) : code_(static_cast<unsigned>(reader.read(kCodeBits))) {
    if (code_ > 2 * kNumberBits) throw std::invalid_argument("a code is unknown");
  }

  // Adds what the numbers will take to `bits`.
  GroupCode(const OrderChooser& numbers, uint64_t& bits) : code_(numbers.best()) {
    const uint64_t in_order = numbers.cost(code_), plain = numbers.count() * numbers.longest();
    if (plain <= in_order) code_ = kNumberBits + numbers.longest();
    bits += kCodeBits + std::min(plain, in_order);
  }

  void describe(BitWriter& writer) const { writer.write(code_, kCodeBits); }

  void write(BitWriter& writer, uint32_t number) const {
    code_ < kNumberBits ? writer.write_number(number, code_) : writer.write(number, code_ - kNumberBits);
  }

  uint64_t read(BitReader& reader) const {
    return code_ < kNumberBits ? reader.read_number(code_) : reader.read(code_ - kNumberBits);
  }

 private:
  unsigned code_ = 0;
};

// The base's exponents, and the members of one group at a time: the elements whose exponent is in its range.
class Members {
 public:
  Members(const Kernels& kernels, Shape shape, const uint8_t* base)
      : kernels_(kernels),
        count_(shape.count),
        exponents_(new uint8_t[count_]),
        words_((count_ + 63) / 64),
        before_(words_.size() + 1) {
    constexpr size_t kTile = 4096;
    uint8_t unwanted[kTile];
    Planes planes;
    planes.fill(unwanted);
    for (size_t done = 0; done < count_; done += kTile) {
      planes[shape.width - 1] = &exponents_[done];
      const Shape tile{std::min(kTile, count_ - done), shape.width, Transform::kRotate};
      kernels.split(tile, base + done * shape.width, nullptr, planes);
    }
  }

  // The eight bits after the sign. For fp16 they reach into the mantissa, which does no harm.
  uint8_t exponent(size_t index) const { return exponents_[index]; }

  void select(Range range) {
    kernels_.match(exponents_.get(), count_, range, words_.data(), before_.data());
    word_ = 0;
  }

  // How many members come before this element.
  uint32_t position(size_t index) const {
    return before_[index / 64] +
           static_cast<uint32_t>(counts_up_to(low_bits(words_[index / 64], index % 64)) >> 56);
  }

  // The inverse, for positions that come in order.
  size_t index(uint64_t position) {
    if (position >= before_.back()) throw std::invalid_argument("a change lies beyond its group");
    while (word_ + 4 < before_.size() && before_[word_ + 4] <= position) word_ += 4;
    for (int step = 0; step < 3; ++step) word_ += before_[word_ + 1] <= position;
    return 64 * word_ + find_one(words_[word_], position - before_[word_]);
  }

 private:
  static constexpr uint64_t kEachByte = 0x0101010101010101;

  // In each byte, the ones in that byte and in those below it.
  static uint64_t counts_up_to(uint64_t word) {
    word -= word >> 1 & 0x55 * kEachByte;
    word = (word & 0x33 * kEachByte) + (word >> 2 & 0x33 * kEachByte);
    return ((word + (word >> 4)) & 0x0f * kEachByte) * kEachByte;
  }

  // How many of the bytes, each below 128, are at most `limit`.
  static uint64_t at_most(uint64_t bytes, uint64_t limit) {
    return (((limit | 0x80) * kEachByte - bytes) >> 7 & kEachByte) * kEachByte >> 56;
  }

  // The place of the one that has `skipped` ones below it: first its byte, then its bit, without a branch.
  static size_t find_one(uint64_t word, uint64_t skipped) {
    const uint64_t counts = counts_up_to(word), shift = 8 * at_most(counts, skipped);
    const uint64_t spread = (word >> shift & 0xff) * kEachByte & 0x8040201008040201;
    const uint64_t ones = (spread + 0x7f * kEachByte) >> 7 & kEachByte;
    return shift + at_most(ones * kEachByte, skipped - (counts << 8 >> shift & 0xff));
  }

  const Kernels& kernels_;
  size_t count_;
  std::unique_ptr<uint8_t[]> exponents_;
  std::vector<uint64_t> words_;
  std::vector<uint32_t> before_;
  size_t word_ = 0;
};

using Histogram = std::array<uint32_t, 1 << kExponentBits>;

// Ranges of equal width over the exponents that most changes have. The first and the last take in the rest.
std::vector<Range> choose_ranges(const Histogram& changes_at, size_t total) {
  const size_t outliers = total / 256;
  size_t low = 0, high = changes_at.size() - 1;
  for (size_t seen = 0; (seen += changes_at[low]) <= outliers;) ++low;
  for (size_t seen = 0; (seen += changes_at[high]) <= outliers;) --high;
  const size_t step = (high - low) / kMaxGroups + 1;
  std::vector<Range> ranges;
  for (size_t first = low; first <= high; first += step) {
    size_t from = first == low ? 0 : first,
           to = first + step > high ? changes_at.size() - 1 : first + step - 1;
    while (from <= to && !changes_at[from]) ++from;
    if (from > to) continue;
    while (!changes_at[to]) --to;
    ranges.push_back({static_cast<uint8_t>(from), static_cast<uint8_t>(to)});
  }
  return ranges;
}

struct Group {
  Range range;
  Change *begin, *end;
  GroupCode gaps, ranks;
};

// Turns the changes' indices into gaps among the members, and adds what the group will take to `bits`.
Group measure(Members& members, Range range, Change* begin, Change* end, uint64_t& bits) {
  members.select(range);
  OrderChooser gaps, ranks;
  uint32_t next = 0;
  for (Change* change = begin; change != end; ++change) {
    const uint32_t position = members.position(change->place);
    gaps.add(change->place = position - next);
    ranks.add(change->rank);
    next = position + 1;
  }
  bits += 2 * kExponentBits + Code(bit_length(static_cast<uint32_t>(end - begin - 1)), kCountOrder).size();
  return {range, begin, end, GroupCode(gaps, bits), GroupCode(ranks, bits)};
}

BitWriter write(Group group, BitWriter writer) {
  writer.write(group.range.low, kExponentBits);
  writer.write(group.range.high, kExponentBits);
  writer.write_number(static_cast<uint32_t>(group.end - group.begin - 1), kCountOrder);
  group.gaps.describe(writer);
  group.ranks.describe(writer);
  for (const Change* change = group.begin; change != group.end; ++change) {
    group.gaps.write(writer, change->place);
    group.ranks.write(writer, change->rank);
  }
  return writer;
}

template <size_t Width>
BitReader apply(Members members, BitReader reader, uint8_t* chunk) {
  unsigned lowest = 0;
  for (uint64_t groups = reader.read(kGroupCountBits) + 1; groups > 0; --groups) {
    const Range range{static_cast<uint8_t>(reader.read(kExponentBits)),
                      static_cast<uint8_t>(reader.read(kExponentBits))};
    if (range.low < lowest || range.high < range.low)
      throw std::invalid_argument("the exponents are out of order");
    lowest = range.high + 1u;
    members.select(range);
    uint64_t left = reader.read_number(kCountOrder) + 1;
    const GroupCode gaps(reader), ranks(reader);
    for (uint64_t position = 0; left > 0; --left, ++position) {
      const size_t index = members.index(position += gaps.read(reader));
      apply_rank<Width>(chunk, index, ranks.read(reader));
    }
  }
  return reader;
}

}  // namespace

bool write_by_exponent(const Kernels& kernels, Shape shape, const uint8_t* base,
                       const std::vector<Change>& changes, uint64_t to_beat, BitWriter& writer) {
  Members members(kernels, shape, base);
  Histogram changes_at{};
  for (const Change& change : changes) ++changes_at[members.exponent(change.place)];
  const std::vector<Range> ranges = choose_ranges(changes_at, changes.size());

  // A counting sort by group, which keeps each group's changes in order.
  std::vector<Change> sorted(changes.size());
  std::array<uint8_t, 1 << kExponentBits> group_of{};
  std::array<Change*, kMaxGroups> ends{};
  Change* begin = sorted.data();
  for (uint8_t g = 0; g < ranges.size(); ++g) {
    ends[g] = begin;
    for (size_t e = ranges[g].low; e <= ranges[g].high; ++e) group_of[e] = g, begin += changes_at[e];
  }
  for (const Change& change : changes) *ends[group_of[members.exponent(change.place)]]++ = change;

  std::vector<Group> groups;
  uint64_t bits = kGroupCountBits;
  for (size_t g = 0; g < ranges.size(); ++g) {
    groups.push_back(measure(members, ranges[g], g ? ends[g - 1] : sorted.data(), ends[g], bits));
  }
  if (bits >= to_beat) return false;
  writer.write(groups.size() - 1, kGroupCountBits);
  for (const Group& group : groups) writer = write(group, writer);
  return true;
}

BitReader apply_by_exponent(const Kernels& kernels, Shape shape, BitReader reader, uint8_t* chunk) {
  return (shape.width == 2 ? apply<2> : apply<4>)(Members(kernels, shape, chunk), reader, chunk);
}

}  // namespace p2psync::codec
