// Moves bytes between a strided tensor and their packed, row-major form.
//
// The host compiler, nvcc and NVRTC all compile this file, so the CPU and the GPU run the same code. NVRTC
// has no standard headers, hence none here.
#pragma once

#ifdef __CUDACC__
#define P2PSYNC_SHARED __host__ __device__ inline
#else
#define P2PSYNC_SHARED inline
#endif

// A GPU thread's loops are short, and unrolling them makes NVRTC take several times as long.
#ifdef __CUDA_ARCH__
#define P2PSYNC_ROLLED _Pragma("unroll 1")
#else
#define P2PSYNC_ROLLED
#endif

namespace p2psync {

using u32 = unsigned int;
using u64 = unsigned long long;

enum class Direction { kGather, kScatter };  // tensor to packed bytes, and back

// The widest access that one GPU thread can make.
struct alignas(16) Vector {
  char bytes[16];  // char, so that it may alias narrower words
};

// An axis has at least two entries, and a tensor fewer than 2^64 bytes.
constexpr u32 kMaxRank = 64;

struct Axis {
  u64 size;    // in words for the innermost axis
  u64 stride;  // in bytes; 0 where the tensor is expanded
};

// A range of one tensor's bytes, and the place of their packed form.
struct Piece {
  char* tensor;      // the tensor's first element
  char* packed;      // where byte `begin` belongs
  u64 begin;         // counted in the tensor's logical order
  u64 length;        // in bytes
  const Axis* axes;  // innermost first
  u32 rank;          // 0 for a contiguous tensor
  u32 word;          // bytes an access: a power of two up to 16 that divides every address and length
};

template <Direction D, class Word>
P2PSYNC_SHARED void move_word(char* tensor, char* packed) {
  char* to = D == Direction::kGather ? packed : tensor;
  const char* from = D == Direction::kGather ? tensor : packed;
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
#else
  __builtin_memcpy(to, from, sizeof(Word));  // a host buffer may have any alignment
#endif
}

template <Direction D, class Word>
P2PSYNC_SHARED void move_row(char* tensor, u64 stride, char* packed, u64 words) {
#ifndef __CUDA_ARCH__
  if (stride == sizeof(Word)) {
    const bool gather = D == Direction::kGather;
    __builtin_memcpy(gather ? packed : tensor, gather ? tensor : packed, words * sizeof(Word));
    return;
  }
#endif
  P2PSYNC_ROLLED
  for (u64 i = 0; i < words; ++i) move_word<D, Word>(tensor + i * stride, packed + i * sizeof(Word));
}

// How many bytes past the tensor's first element its `row`th row starts.
P2PSYNC_SHARED u64 locate_row(const Piece& piece, u64 row) {
  u64 offset = 0;
  P2PSYNC_ROLLED
  for (u32 i = 1; i < piece.rank; ++i) {
    const Axis axis = piece.axes[i];
    offset += row % axis.size * axis.stride;
    row /= axis.size;
  }
  return offset;
}

template <Direction D, class Word>
P2PSYNC_SHARED void move_words(const Piece& piece) {
  u64 left = piece.length / sizeof(Word);
  if (piece.rank == 0) return move_row<D, Word>(piece.tensor + piece.begin, sizeof(Word), piece.packed, left);

  const Axis inner = piece.axes[0];
  u64 row = piece.begin / sizeof(Word) / inner.size;
  u64 column = piece.begin / sizeof(Word) % inner.size;
  P2PSYNC_ROLLED
  for (char* packed = piece.packed; left > 0; ++row, column = 0) {
    const u64 words = inner.size - column < left ? inner.size - column : left;
    char* first = piece.tensor + locate_row(piece, row) + column * inner.stride;
    move_row<D, Word>(first, inner.stride, packed, words);
    packed += words * sizeof(Word);
    left -= words;
  }
}

template <Direction D>
P2PSYNC_SHARED void move_piece(const Piece& piece) {
  switch (piece.word) {
    case 16:
      return move_words<D, Vector>(piece);
    case 8:
      return move_words<D, u64>(piece);
    case 4:
      return move_words<D, u32>(piece);
    case 2:
      return move_words<D, unsigned short>(piece);
    default:
      return move_words<D, unsigned char>(piece);
  }
}

// The widest word that divides every number that was or-ed into `bits`.
P2PSYNC_SHARED u32 widest_word(u64 bits) {
  bits |= sizeof(Vector);
  return static_cast<u32>(bits & (~bits + 1));
}

// At most `limit` bytes of `piece`, from `at` on. Both must be multiples of its word.
P2PSYNC_SHARED Piece slice(Piece piece, u64 at, u64 limit) {
  piece.packed += at;
  piece.begin += at;
  piece.length = piece.length - at < limit ? piece.length - at : limit;
  if (piece.rank == 0) {  // so that an odd length narrows only the last slice
    piece.word = widest_word(reinterpret_cast<u64>(piece.tensor) | piece.begin | piece.length);
  }
  return piece;
}

}  // namespace p2psync
