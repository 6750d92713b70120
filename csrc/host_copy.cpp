#include "host_copy.h"

#include <algorithm>

#include "plan.h"
#include "uncached_copy.h"

namespace p2psync {
namespace {

// Long enough to pay for waking a thread, and short enough to keep all of them busy to the end.
constexpr u64 kTaskBytes = 1 << 20;

// Below this, the fence after an uncached copy costs more than the copy saves.
constexpr u64 kSmallestUncached = 16 << 10;

// A tile of a transposed tensor, which fits the first-level cache.
constexpr u64 kTileColumns = 64, kTileColumnBytes = 256;

// A task starts `at` bytes into a piece and ends where the next task starts.
struct Mark {
  size_t piece;
  u64 at;
};

std::vector<Mark> mark_tasks(const std::vector<Piece>& pieces) {
  std::vector<Mark> marks;
  u64 next = 0;  // from the start of the current piece to the start of the next task
  for (size_t i = 0; i < pieces.size(); ++i) {
    const u64 length = padded(pieces[i].length);
    for (; next < length; next += kTaskBytes) marks.push_back({i, next});
    next -= length;
  }
  marks.push_back({pieces.size(), 0});
  return marks;
}

// Row by row, a transposed tensor would use one word of each cache line that it loads, and with the usual
// strides those lines evict each other. Through a tile, its columns and the packed rows both move in runs.
template <Direction D, class Word>
void move_rows_in_tiles(const Piece& piece, char* tensor, char* packed, u64 rows) {
  const Axis across = piece.axes[0], down = piece.axes[1];
  alignas(kAlignment) char tile[kTileColumns * kTileColumnBytes];
  for (u64 first = 0; first < across.size; first += kTileColumns) {
    const u64 columns = std::min(kTileColumns, across.size - first);
    const auto move_columns = [&] {
      for (u64 i = 0; i < columns; ++i) {
        move_row<D, Word>(tensor + (first + i) * across.stride, down.stride, tile + i * kTileColumnBytes,
                          rows);
      }
    };
    if (D == Direction::kGather) move_columns();
    for (u64 i = 0; i < rows; ++i) {
      char* row = packed + (i * across.size + first) * sizeof(Word);
      move_row<D, Word>(tile + i * sizeof(Word), kTileColumnBytes, row, columns);
    }
    if (D == Direction::kScatter) move_columns();
  }
}

template <Direction D, class Word>
void move_transposed(const Piece& piece) {
  const u64 row_bytes = piece.axes[0].size * sizeof(Word), height = piece.axes[1].size;
  u64 at = std::min((row_bytes - piece.begin % row_bytes) % row_bytes, piece.length);
  move_words<D, Word>(slice(piece, 0, at));
  while (const u64 left = (piece.length - at) / row_bytes) {
    const u64 row = (piece.begin + at) / row_bytes;
    const u64 rows = std::min({left, height - row % height, u64{kTileColumnBytes / sizeof(Word)}});
    move_rows_in_tiles<D, Word>(piece, piece.tensor + locate_row(piece, row), piece.packed + at, rows);
    at += rows * row_bytes;
  }
  move_words<D, Word>(slice(piece, at, row_bytes));
}

template <Direction D>
void move_on_host(const Piece& piece) {
  if (piece.rank >= 2 && piece.axes[0].stride >= kAlignment) {
    if (piece.word == 1) return move_transposed<D, unsigned char>(piece);
    if (piece.word == 2) return move_transposed<D, unsigned short>(piece);
    if (piece.word == 4) return move_transposed<D, u32>(piece);
    if (piece.word == 8) return move_transposed<D, u64>(piece);
    return move_transposed<D, Vector>(piece);
  }
  if (piece.rank > 0 || piece.length < kSmallestUncached) return move_piece<D>(piece);
  char* tensor = piece.tensor + piece.begin;
  if (D == Direction::kGather) return uncached_copy(piece.packed, tensor, piece.length);
  uncached_copy(tensor, piece.packed, piece.length);
}

template <Direction D>
void run_task(const std::vector<Piece>& pieces, Mark from, Mark to) {
  for (size_t i = from.piece; i < to.piece || (i == to.piece && to.at > 0); ++i) {
    const u64 at = i == from.piece ? from.at : 0;
    const u64 end = i == to.piece ? to.at : pieces[i].length;
    const Piece piece = slice(pieces[i], at, end - at);
    move_on_host<D>(piece);
    if (D == Direction::kGather) zero_padding(piece);
  }
}

}  // namespace

void copy_on_host(Direction direction, const std::vector<Piece>& pieces, Workers& workers) {
  const std::vector<Mark> marks = mark_tasks(pieces);
  const auto run =
      direction == Direction::kGather ? run_task<Direction::kGather> : run_task<Direction::kScatter>;
  workers.run(marks.size() - 1, [&](size_t task) { run(pieces, marks[task], marks[task + 1]); });
}

}  // namespace p2psync
