#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace p2psync {
namespace {

constexpr size_t kFixedFields = 4;  // address, offset, item and rank

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

Plan::Plan(Direction direction, const std::vector<u64>& table, Window window) {
  const bool gather = direction == Direction::kGather;
  require(!gather || (window.start | window.size) % kAlignment == 0, "the window's ends are not aligned");
  axes_.reserve(table.size() / 2);  // an upper bound, so that pointers into axes_ stay valid
  pieces_.reserve(table.size() / kFixedFields);

  for (size_t at = 0; at < table.size();) {
    require(table.size() - at >= kFixedFields, "the table of tensors is cut short");
    const u64 address = table[at], offset = table[at + 1], item = table[at + 2], rank = table[at + 3];
    at += kFixedFields;
    require(rank <= (table.size() - at) / 2, "the table of tensors is cut short");
    const u64* sizes = table.data() + at;
    at += 2 * rank;

    u64 size = item;
    for (u64 i = 0; i < rank; ++i) size *= sizes[i];
    if (size == 0) continue;
    require(offset % kAlignment == 0, "a tensor's offset is not aligned");
    const u64 first = std::max(offset, window.start);
    const u64 last = std::min(offset + size, window.start + window.size);
    require(gather || (first == offset && last == offset + size), "a tensor lies outside the buffer");
    if (first >= last) continue;

    Piece piece{};
    piece.tensor = reinterpret_cast<char*>(address);
    piece.packed = window.data + (first - window.start);
    piece.begin = first - offset;
    piece.length = last - first;
    add_axes(piece, item, sizes, sizes + rank, rank);
    pieces_.push_back(slice(piece, 0, piece.length));
  }
}

// Describes the tensor with the fewest axes and the widest words, since each axis costs a division a row.
void Plan::add_axes(Piece& piece, u64 item, const u64* sizes, const u64* strides, u64 rank) {
  const size_t first = axes_.size();
  axes_.push_back({item, 1});  // the innermost run of contiguous bytes
  u64 bits = reinterpret_cast<u64>(piece.tensor);
  for (u64 i = rank; i-- > 0;) {
    if (sizes[i] == 1) continue;
    const u64 stride = strides[i] * item;
    if (stride == axes_.back().size * axes_.back().stride) {
      axes_.back().size *= sizes[i];
    } else {
      axes_.push_back({sizes[i], stride});
      bits |= stride;
    }
  }
  if (axes_.size() == first + 1) return axes_.pop_back();

  Axis& run = axes_[first];
  piece.word = widest_word(bits | run.size);
  run = {run.size / piece.word, piece.word};
  piece.axes = run.size == 1 ? &run + 1 : &run;
  piece.rank = static_cast<u32>(axes_.data() + axes_.size() - piece.axes);
}

}  // namespace p2psync
