// Decides what goes into one slot of the ring, and by which means. Makes no driver calls.
#pragma once

#include <vector>

#include "cuda/ring.h"
#include "piece.h"

namespace p2psync::cuda {

// The part of one device's pieces that no batch has taken yet.
class Backlog {
 public:
  explicit Backlog(const std::vector<Piece>& pieces) : pieces_(pieces) {}

  bool empty() const { return index_ == pieces_.size(); }
  Piece peek(u64 limit) const { return slice(pieces_[index_], at_, limit); }
  void advance(u64 length);

 private:
  const std::vector<Piece>& pieces_;
  size_t index_ = 0;
  u64 at_ = 0;
};

struct Route {
  Direction direction;
  bool direct;  // the buffer is pinned, so the device can reach it without the slot's data
  bool kernel;  // the device has the kernel; without it, every piece must be contiguous
};

class Batch {
 public:
  // Takes from `backlog` until the slot is full. The slot must be idle, as this writes its table.
  Batch(Backlog& backlog, Slot slot, Route route);

  // For the copy engine: large contiguous pieces.
  const std::vector<Piece>& copies() const { return copies_; }

  // For the kernel: all the others, in pinned memory, one for each block of threads.
  const Piece* table() const { return table_; }
  u32 table_rows() const { return rows_; }

  // For the host: between the slot's data, which plays the tensor, and a buffer that is not pinned.
  const std::vector<Piece>& bounces() const { return bounces_; }

 private:
  u64 add_rows(Piece piece);

  std::vector<Piece> copies_, bounces_;
  Piece* table_;  // grows up from the start of the slot's table
  u32 rows_ = 0;
  Axis* axes_;  // grows down from its end
};

}  // namespace p2psync::cuda
