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

// The cache lines that one band of a transposed tensor keeps in use.
constexpr u64 kBandWords = 64;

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

bool is_transposed(const Piece& piece) {
  return piece.rank >= 2 && piece.axes[0].stride >= kAlignment && piece.axes[0].size > kBandWords;
}

// Row by row, a transposed tensor would use one word of each cache line that it loads. The next rows need the
// rest of those lines, so go down a narrow band of columns at a time.
template <Direction D>
void move_in_bands(const Piece& piece) {
  const u64 row_bytes = piece.axes[0].size * piece.word;
  const u64 band_bytes = kBandWords * piece.word;
  const u64 width = std::min(row_bytes, piece.length);
  for (u64 column = 0; column < width; column += band_bytes) {
    const u64 length = std::min(band_bytes, width - column);
    for (u64 at = column; at < piece.length; at += row_bytes) move_piece<D>(slice(piece, at, length));
  }
}

template <Direction D>
void move_on_host(const Piece& piece) {
  if (is_transposed(piece)) return move_in_bands<D>(piece);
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
