// Turns the table of tensors that Python builds into pieces, cut to a window of the byte stream.
#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include "piece.h"

namespace p2psync {

// Tensors start on cache lines, which also suits every dtype and every vector access.
constexpr u64 kAlignment = 64;

constexpr u64 padded(u64 size) {
  return (size + kAlignment - 1) / kAlignment * kAlignment;
}

// Only a tensor's last piece has a length that is not a multiple of the alignment.
inline void zero_padding(const Piece& piece) {
  std::memset(piece.packed + piece.length, 0, padded(piece.length) - piece.length);
}

// The bytes [start, start + size) of the stream.
struct Window {
  char* data;
  u64 start;
  u64 size;
};

class Plan {
 public:
  // For each tensor, `table` holds: address, offset in the stream, bytes an item, rank, sizes, and strides in
  // items. A contiguous tensor is one large item. Throws std::invalid_argument if an offset is misaligned, or
  // if a tensor to be scattered into reaches outside the window.
  Plan(Direction direction, const std::vector<u64>& table, Window window);
  Plan(Plan&&) = default;  // and no copies, as the pieces point into axes_

  const std::vector<Piece>& pieces() const { return pieces_; }

 private:
  void add_axes(Piece& piece, u64 item, const u64* sizes, const u64* strides, u64 rank);

  std::vector<Axis> axes_;
  std::vector<Piece> pieces_;
};

}  // namespace p2psync
