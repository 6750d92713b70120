// AVX2 kernels. Only the functions marked for it use AVX2, so the module loads on any CPU.
#include "codec/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#include <tuple>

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

// A vector as unsigned elements, on which the compiler does the arithmetic.
template <size_t Width>
struct Elements {
  using Element =
      std::tuple_element_t<__builtin_ctz(Width), std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;
  typedef Element Type __attribute__((vector_size(kLanes)));
};

// As `fold` of the differences.
template <size_t Width>
AVX2 inline Vector subtract(Vector values, Vector base) {
  using Type = typename Elements<Width>::Type;
  const Type differences = Type(values) - Type(base);
  return Vector((differences + differences) ^ -(differences >> (8 * Width - 1)));
}

template <size_t Width>
AVX2 inline Vector add(Vector folded, Vector base) {
  using Type = typename Elements<Width>::Type;
  return Vector(Type(base) + (Type(folded) >> 1 ^ -(Type(folded) & 1)));
}

// The portable kernels finish the elements that do not fill a vector.
Shape rest(Shape shape, size_t done) {
  return {shape.count - done, shape.width, shape.transform};
}

template <size_t Width>
AVX2 void split(Shape shape, const uint8_t* chunk, const uint8_t* base, Planes planes) {
  size_t done = 0;
  for (; done + kLanes <= shape.count; done += kLanes) {
    Vector vectors[Width];
    UNROLLED for (size_t i = 0; i < Width; ++i) {
      vectors[i] = load(chunk + done * Width + i * kLanes);
      if (!base) continue;
      const Vector old = load(base + done * Width + i * kLanes);
      vectors[i] =
          shape.transform == Transform::kSubtract ? subtract<Width>(vectors[i], old) : vectors[i] ^ old;
    }
    unzip(vectors);
    if (shape.transform == Transform::kRotate) rotate_top_left<1>(vectors);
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
    if (shape.transform == Transform::kRotate) rotate_top_left<15>(vectors);
    zip(vectors);
    UNROLLED for (size_t i = 0; i < Width; ++i) {
      if (base) {
        const Vector old = load(base + done * Width + i * kLanes);
        vectors[i] = shape.transform == Transform::kSubtract ? add<Width>(vectors[i], old) : vectors[i] ^ old;
      }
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

AVX2 inline uint64_t within(const uint8_t* bytes, Vector low, Vector span) {
  const Vector above = _mm256_sub_epi8(load(bytes), low);
  return static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_min_epu8(above, span), above)));
}

AVX2 void match(const uint8_t* bytes, size_t count, Range range, uint64_t* matched, uint32_t* before) {
  const Vector low = _mm256_set1_epi8(static_cast<char>(range.low));
  const Vector span = _mm256_set1_epi8(static_cast<char>(range.high - range.low));
  for (uint32_t total = *before; count >= 2 * kLanes; count -= 2 * kLanes, bytes += 2 * kLanes) {
    const uint64_t word = within(bytes, low, span) | within(bytes + kLanes, low, span) << kLanes;
    *matched++ = word;
    *++before = total += static_cast<uint32_t>(__builtin_popcountll(word));
  }
  kPortable.match(bytes, count, range, matched, before);
}

const Kernels kAvx2 = {
    [](Shape shape, auto... others) { with_width(shape.width, [&](auto w) { split<w>(shape, others...); }); },
    [](Shape shape, auto... others) { with_width(shape.width, [&](auto w) { join<w>(shape, others...); }); },
    [](Shape shape, auto... others) {
      with_width(shape.width, [&](auto w) { compare<w>(shape, others...); });
    },
    match,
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
