// Packs tensors into pinned host memory, and unpacks them from it: one block of threads for each piece.
//
// The table and the packed bytes are both read and written in place, across the bus, so staging needs no
// device memory at all.
#include "piece.h"

namespace p2psync {

// The table is across the bus and every access needs the axes, so one thread fetches them for the block.
__device__ Piece fetch_row(const Piece* table) {
  __shared__ Piece row;
  __shared__ Axis axes[kMaxRank];
  if (threadIdx.x == 0) {
    row = table[blockIdx.x];
    P2PSYNC_ROLLED
    for (u32 i = 0; i < row.rank; ++i) axes[i] = row.axes[i];
    row.axes = axes;
  }
  __syncthreads();
  return row;
}

template <Direction D>
__device__ void move_pieces(const Piece* table) {
  const Piece piece = fetch_row(table);
  P2PSYNC_ROLLED
  for (u64 at = threadIdx.x * sizeof(Vector); at < piece.length; at += blockDim.x * sizeof(Vector)) {
    Piece part = slice(piece, at, sizeof(Vector));
    Vector* const packed = reinterpret_cast<Vector*>(part.packed);

    // Where the tensor allows only narrow words, collect them, so that the bus still sees whole vectors.
    Vector words;
    const bool collect = part.word < sizeof(Vector) && part.length == sizeof(Vector);
    if (collect) part.packed = words.bytes;

    if (collect && D == Direction::kScatter) words = *packed;
    move_piece<D>(part);
    if (collect && D == Direction::kGather) *packed = words;
  }
}

extern "C" __global__ void p2psync_pack(const Piece* table) {
  move_pieces<Direction::kGather>(table);
}

extern "C" __global__ void p2psync_unpack(const Piece* table) {
  move_pieces<Direction::kScatter>(table);
}

}  // namespace p2psync
