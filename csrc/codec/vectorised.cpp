// AVX2 kernels. Only the functions marked for it use AVX2, so the module loads on any CPU.
#include "codec/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
// A loop over registers keeps them out of memory only if it is unrolled.
#define UNROLLED _Pragma("GCC unroll 8")

namespace p2psync::codec {
namespace {

using Vector = __m256i;
constexpr size_t kLanes = sizeof(Vector);
// AVX2 packs and unpacks within 128-bit halves. Swapping the middle quarters makes up for that.
constexpr int kSwapMiddle = 0b11'01'10'00;

AVX2 inline Vector load(const uint8_t* bytes) {
  return _mm256_loadu_si256(reinterpret_cast<const Vector*>(bytes));
}

AVX2 inline void store(uint8_t* bytes, Vector vector) {
  _mm256_storeu_si256(reinterpret_cast<Vector*>(bytes), vector);
}

// Turns kLanes elements into their planes, by moving the even bytes before the odd ones log2(Width) times.
template <size_t Width>
AVX2 inline void unzip(Vector (&vectors)[Width]) {
  const Vector low_bytes = _mm256_set1_epi16(0xff);
  UNROLLED for (size_t round = 1; round < Width; round *= 2) {
    Vector next[Width];
    UNROLLED for (size_t i = 0; i < Width / 2; ++i) {
      const Vector a = vectors[2 * i], b = vectors[2 * i + 1];
      next[i] = _mm256_packus_epi16(a & low_bytes, b & low_bytes);
      next[i + Width / 2] = _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
    }
    UNROLLED for (size_t i = 0; i < Width; ++i) vectors[i] = _mm256_permute4x64_epi64(next[i], kSwapMiddle);
  }
}

template <size_t Width>
AVX2 inline void zip(Vector (&vectors)[Width]) {
  UNROLLED for (size_t round = 1; round < Width; round *= 2) {
    Vector last[Width];
    UNROLLED for (size_t i = 0; i < Width; ++i) last[i] = _mm256_permute4x64_epi64(vectors[i], kSwapMiddle);
    UNROLLED for (size_t i = 0; i < Width / 2; ++i) {
      vectors[2 * i] = _mm256_unpacklo_epi8(last[i], last[i + Width / 2]);
      vectors[2 * i + 1] = _mm256_unpackhi_epi8(last[i], last[i + Width / 2]);
    }
  }
}

// Rotates to the left each 16-bit number whose high byte is in the top plane and low byte in the next.
template <int Bits, size_t Width>
AVX2 inline void rotate_top_left(Vector (&planes)[Width]) {
  if constexpr (Width > 1) {
    constexpr int kShift = Bits % 8;
    const Vector high = planes[Width - (Bits < 8 ? 1 : 2)], low = planes[Width - (Bits < 8 ? 2 : 1)];
    const Vector carried = _mm256_set1_epi8((1 << kShift) - 1);
    planes[Width - 1] =
        (_mm256_slli_epi16(high, kShift) & ~carried) | (_mm256_srli_epi16(low, 8 - kShift) & carried);
    planes[Width - 2] =
        (_mm256_slli_epi16(low, kShift) & ~carried) | (_mm256_srli_epi16(high, 8 - kShift) & carried);
  }
}

// The portable kernels finish the elements that do not fill a vector.
Shape rest(Shape shape, size_t done) {
  return {shape.count - done, shape.width, shape.rotate};
}

template <size_t Width>
AVX2 void split(Shape shape, const uint8_t* chunk, const uint8_t* base, Planes planes) {
  size_t done = 0;
  for (; done + kLanes <= shape.count; done += kLanes) {
    Vector vectors[Width];
    UNROLLED for (size_t i = 0; i < Width; ++i) {
      vectors[i] = load(chunk + done * Width + i * kLanes);
      if (base) vectors[i] ^= load(base + done * Width + i * kLanes);
    }
    unzip(vectors);
    if (shape.rotate) rotate_top_left<1>(vectors);
    UNROLLED for (size_t p = 0; p < Width; ++p) store(planes[p] + done, vectors[p]);
  }
  Planes ends{};
  UNROLLED for (size_t p = 0; p < Width; ++p) ends[p] = planes[p] + done;
  kPortable.split(rest(shape, done), chunk + done * Width, base ? base + done * Width : nullptr, ends);
}

template <size_t Width>
AVX2 void join(Shape shape, ConstPlanes planes, const uint8_t* base, uint8_t* chunk) {
  size_t done = 0;
  for (; done + kLanes <= shape.count; done += kLanes) {
    Vector vectors[Width];
    UNROLLED for (size_t p = 0; p < Width; ++p) vectors[p] = load(planes[p] + done);
    if (shape.rotate) rotate_top_left<15>(vectors);
    zip(vectors);
    UNROLLED for (size_t i = 0; i < Width; ++i) {
      if (base) vectors[i] ^= load(base + done * Width + i * kLanes);
      store(chunk + done * Width + i * kLanes, vectors[i]);
    }
  }
  ConstPlanes ends{};
  UNROLLED for (size_t p = 0; p < Width; ++p) ends[p] = planes[p] + done;
  kPortable.join(rest(shape, done), ends, base ? base + done * Width : nullptr, chunk + done * Width);
}

// A bit for each of kLanes elements.
template <size_t Width>
AVX2 inline uint64_t differing(const uint8_t* chunk, const uint8_t* base) {
  Vector vectors[Width];
  UNROLLED for (size_t i = 0; i < Width; ++i) vectors[i] = load(chunk + i * kLanes) ^ load(base + i * kLanes);
  unzip(vectors);
  UNROLLED for (size_t p = 1; p < Width; ++p) vectors[0] |= vectors[p];
  return ~static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(vectors[0], _mm256_setzero_si256())));
}

template <size_t Width>
AVX2 void compare(Shape shape, const uint8_t* chunk, const uint8_t* base, uint64_t* changed) {
  constexpr size_t kHalf = kLanes * Width;
  size_t done = 0;
  for (; done + 2 * kLanes <= shape.count; done += 2 * kLanes, chunk += 2 * kHalf, base += 2 * kHalf) {
    *changed++ = differing<Width>(chunk, base) | differing<Width>(chunk + kHalf, base + kHalf) << kLanes;
  }
  kPortable.compare(rest(shape, done), chunk, base, changed);
}

const Kernels kAvx2 = {
    [](Shape shape, auto... others) { with_width(shape.width, [&](auto w) { split<w>(shape, others...); }); },
    [](Shape shape, auto... others) { with_width(shape.width, [&](auto w) { join<w>(shape, others...); }); },
    [](Shape shape, auto... others) {
      with_width(shape.width, [&](auto w) { compare<w>(shape, others...); });
    },
};

}  // namespace
}  // namespace p2psync::codec

#endif

namespace p2psync::codec {

const Kernels& best_kernels() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kPortable;
}

}  // namespace p2psync::codec
