// Runs csrc/pack.cu on the CPU.
#include <vector>

#include "machine.h"

namespace {
struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;
}  // namespace

#define __device__
#define __global__
#define __shared__ static
#define __syncthreads()  // thread 0, the only one that others wait for, runs first
#include "pack.cu"

namespace fake {
namespace {

using p2psync::Axis;
using p2psync::Piece;

// Points `piece` at the bytes behind its device address. False if a GPU would fault on it.
bool translate(Piece& piece, int device) {
  Machine& state = machine();
  u64 extent = piece.begin + piece.length;
  u64 bits = reinterpret_cast<u64>(piece.tensor) | piece.begin | piece.length;
  if (piece.rank > 0) {
    if (!state.resolve(kHost, piece.axes, piece.rank * sizeof(Axis), "the kernel's axes")) return false;
    extent = piece.word;
    for (const Axis* axis = piece.axes; axis < piece.axes + piece.rank; ++axis) {
      extent += (axis->size - 1) * axis->stride;
      bits |= axis->stride;
    }
  }
  if (bits % piece.word || reinterpret_cast<u64>(piece.packed) % sizeof(p2psync::Vector)) {
    state.complaints += "the kernel made a misaligned access\n";
    return false;
  }
  piece.tensor = state.resolve(device, piece.tensor, extent, "the kernel's tensor");
  return piece.tensor && state.resolve(kHost, piece.packed, piece.length, "the kernel's packed bytes");
}

}  // namespace

void run_kernel(const CUfunc_st& function, const Piece* table, unsigned blocks, unsigned threads) {
  if (!machine().resolve(kHost, table, blocks * sizeof(Piece), "the kernel's table")) return;
  std::vector<Piece> translated(table, table + blocks);
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!translate(translated[blockIdx.x], function.device)) return;
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) function.kernel(translated.data());
  }
}

}  // namespace fake
