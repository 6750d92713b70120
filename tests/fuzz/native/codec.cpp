// What the fuzzer does with an input. Each buffer is an allocation of its own, so that the sanitizer sees a
// step beyond it, and the portable and the vectorised kernels must agree.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "codec/dense.h"
#include "codec/sparse.h"

namespace p2psync::codec {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr size_t kMostElements = 1536;

void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::abort();
}

// As floats of either width, these have 16 exponents.
Bytes make_base(Shape shape) {
  static const Bytes noise = [] {
    Bytes bytes(kMostElements * kMaxWidth);
    uint32_t state = 1;
    for (size_t i = 0; i < bytes.size(); ++i) {
      state = state * 1664525 + 1013904223;
      bytes[i] = static_cast<uint8_t>(i % 2 ? (state >> 24 & 0x87) | 0x38 : state >> 24);
    }
    return bytes;
  }();
  return Bytes(noise.data(), noise.data() + shape.count * shape.width);
}

std::optional<Bytes> decode(const Kernels& kernels, Shape shape, bool by_exponent, const Bytes& changes,
                            const Bytes& base) {
  Bytes chunk(base.size());
  try {
    apply_changes(kernels, shape, by_exponent, changes.data(), changes.size(), base.data(), chunk.data());
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
  return chunk;
}

void check_decoding(Shape shape, bool by_exponent, const Bytes& changes, const Bytes& base) {
  require(decode(kPortable, shape, by_exponent, changes, base) ==
              decode(best_kernels(), shape, by_exponent, changes, base),
          "the kernels decode differently");
}

// The input's bytes are added to the elements of one exponent in four, which makes coding by exponent pay.
// Its last two then spoil the encoding in one place, and so reach as deep as a valid one does.
void check_round_trip(Shape shape, bool by_exponent, const Bytes& input, const Bytes& base) {
  Bytes chunk = base, changes(base.size());
  for (size_t at = 0, next = 0; at < base.size() && next < input.size(); at += shape.width) {
    if ((base[at + shape.width - 1] & 7) < 2 || input[next] == 0xFF) chunk[at] += input[next++];
  }
  const auto written = write_changes(best_kernels(), shape, by_exponent, chunk.data(), base.data(),
                                     changes.data(), changes.size());
  if (!written) return;
  Bytes exact(changes.data(), changes.data() + written->size);
  require(decode(kPortable, shape, written->by_exponent, exact, base) == chunk, "the round trip differs");
  if (input.size() < 2) return;
  exact[input.end()[-2] % exact.size()] ^= input.back();
  check_decoding(shape, written->by_exponent, exact, base);
}

// The input's last two bytes spoil the encoding, as above.
void check_dense(Shape shape, const Bytes& input, const Bytes& base) {
  Bytes chunk = base, decoded(base.size()), differences(2 * base.size() + 64);
  for (size_t at = 0; at < std::min(input.size(), chunk.size()); ++at) chunk[at] += input[at];
  const auto size = write_dense(shape, chunk.data(), base.data(), differences.data(), differences.size());
  if (!size || input.size() < 2) return;
  Bytes exact(differences.data(), differences.data() + *size);
  apply_dense(shape, exact.data(), exact.size(), base.data(), decoded.data());
  require(decoded == chunk, "the dense round trip differs");
  exact[input.end()[-2] % exact.size()] ^= input.back();
  try {
    apply_dense(shape, exact.data(), exact.size(), base.data(), decoded.data());
  } catch (const std::invalid_argument&) {
  }
}

void check_planes(Shape shape, const Bytes& input, const Bytes& base) {
  Bytes chunk(base.size()), joined(base.size());
  std::copy_n(input.begin(), std::min(input.size(), chunk.size()), chunk.begin());
  std::vector<Bytes> memory(shape.width, Bytes(shape.count));
  Planes planes{};
  ConstPlanes filled{};
  for (size_t p = 0; p < shape.width; ++p) filled[p] = planes[p] = memory[p].data();
  for (const bool vectorised : {false, true}) {
    (vectorised ? kPortable : best_kernels()).split(shape, chunk.data(), base.data(), planes);
    (vectorised ? best_kernels() : kPortable).join(shape, filled, base.data(), joined.data());
    require(joined == chunk, "the planes do not join to what was split");
  }
}

}  // namespace

// The first byte picks the check, the width and the method, and the second the chunk's length. What is left
// out here, functions.cpp refuses.
extern "C" int check_codec(const uint8_t* data, size_t size) {
  if (size < 2) return 0;
  const unsigned check = data[0] & 3u, method = (data[0] >> 4) % 3u;
  const size_t count = data[1] < 252 ? data[1] + 1u : kMostElements - (data[1] - 252u);
  const Shape shape{count, size_t{1} << (data[0] >> 2 & 3), Transform(method)};
  const Bytes input(data + 2, data + size), base = make_base(shape);
  if (check == 0) {
    if (shape.width > 1 || shape.transform != Transform::kRotate) check_planes(shape, input, base);
  } else if (check == 3 && (shape.width == 2 || shape.width == 4)) {
    check_dense({count, shape.width, {}}, input, base);
  } else if (shape.width <= kMaxSparseWidth) {
    const bool by_exponent = method && shape.width > 1;
    (check == 1 ? check_round_trip : check_decoding)({count, shape.width, {}}, by_exponent, input, base);
  }
  return 0;
}

}  // namespace p2psync::codec
