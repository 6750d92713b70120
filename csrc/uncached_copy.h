// memcpy for data that would leave the cache before anyone reads it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace p2psync {

// An ordinary store first reads the line that it is about to overwrite, which is a third of a copy's traffic.
// memcpy avoids that only within one very large call, and a thread's share of a state is many smaller ones.
inline void uncached_copy(char* to, const char* from, size_t size) {
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  const size_t end = head + (size - head) / kLine * kLine;
  std::memcpy(to, from, head);
  for (size_t line = head; line < end; line += kLine) {
#pragma GCC unroll 4
    for (size_t at = 0; at < kLine; at += sizeof(__m128i)) {
      const __m128i vector = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + line + at));
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + line + at), vector);
    }
  }
  _mm_sfence();  // such stores are not ordered with the ones that announce the result
  std::memcpy(to + end, from + end, size - end);
#else
  std::memcpy(to, from, size);
#endif
}

}  // namespace p2psync
