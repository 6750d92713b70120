#include "cuda/batch.h"

#include <algorithm>

#include "plan.h"

namespace p2psync::cuda {
namespace {

// The copy engine is a little faster than the kernel, but idles for microseconds between two copies.
constexpr u64 kSmallestCopy = 1 << 20;

// The bus splits transfers at boundaries of the host's address, so a large piece should start on one.
constexpr u64 kBusAlignment = 4096;

// What one block of threads moves: a few accesses a thread, so that reading the row costs little beside them.
constexpr u64 kRowBytes = 32 << 10;

// A direct batch needs no room in the slot. This bound only lets several devices take turns.
constexpr u64 kDirectBatchBytes = 64 << 20;

}  // namespace

void Backlog::advance(u64 length) {
  at_ += length;
  if (at_ < pieces_[index_].length) return;
  ++index_;
  at_ = 0;
}

Batch::Batch(Backlog& backlog, Slot slot, Route route)
    : table_(reinterpret_cast<Piece*>(slot.table)),
      axes_(reinterpret_cast<Axis*>(slot.table + slot.table_size)) {
  const u64 capacity = route.direct ? kDirectBatchBytes : slot.data_size;
  for (u64 used = 0; used < capacity && !backlog.empty();) {
    const Piece wanted = backlog.peek(capacity - used);
    Piece piece = wanted;
    if (!route.direct) piece.packed = slot.data + used;
    const u64 head = -reinterpret_cast<u64>(piece.packed) % kBusAlignment;
    if (route.kernel && head > 0 && piece.length >= kSmallestCopy) piece.length = head;

    if (piece.rank == 0 && (piece.length >= kSmallestCopy || !route.kernel)) {
      copies_.push_back(piece);
    } else {
      piece.length = add_rows(piece);
      if (piece.length == 0) return;
    }

    if (!route.direct) {
      bounces_.push_back({piece.packed, wanted.packed, 0, piece.length, nullptr, 0, 1});
    } else if (route.direction == Direction::kGather) {
      zero_padding(piece);
    }
    backlog.advance(piece.length);
    used += padded(piece.length);
  }
}

// Returns how many of the piece's bytes the table had room for.
u64 Batch::add_rows(Piece piece) {
  const u64 room = static_cast<u64>(reinterpret_cast<char*>(axes_) - reinterpret_cast<char*>(table_ + rows_));
  const u64 axes_size = piece.rank * sizeof(Axis);
  if (room < axes_size + sizeof(Piece)) return 0;

  axes_ -= piece.rank;
  std::copy_n(piece.axes, piece.rank, axes_);
  piece.axes = axes_;
  const u64 length = std::min(piece.length, (room - axes_size) / sizeof(Piece) * kRowBytes);
  for (u64 at = 0; at < length; at += kRowBytes) table_[rows_++] = slice(piece, at, kRowBytes);
  return length;
}

}  // namespace p2psync::cuda
