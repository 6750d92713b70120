#include "codec/survey.h"

#include <algorithm>
#include <cmath>

namespace p2psync::codec {
namespace {

// Enough to place a plane's entropy within a tenth of a bit, in runs of about a cache line.
constexpr size_t kRuns = 64;
constexpr size_t kRunLength = 32;
constexpr size_t kSampleSize = kRuns * kRunLength;

// Each run lies in its own part of the chunk, at an offset that no row length keeps in step with.
size_t start_of_run(size_t run, size_t count) {
  constexpr size_t kGoldenRatio = 40503;  // its fraction, of 65536
  const size_t part = count / kRuns;
  return run * part + (part - kRunLength) * (run * kGoldenRatio % 65536) / 65536;
}

double entropy(const uint8_t* bytes, size_t size) {
  unsigned counts[256] = {};
  for (size_t i = 0; i < size; ++i) ++counts[bytes[i]];
  const auto total = static_cast<float>(size);
  float bits = 0, symbols = 0;
  for (const unsigned count : counts) {
    if (!count) continue;
    bits += static_cast<float>(count) * std::log2(total / static_cast<float>(count));
    ++symbols;
  }
  // A sample looks more orderly than its source. This is the Miller-Madow correction for that.
  return (bits + (symbols - 1) / (2 * std::log(2.0f))) / total;
}

}  // namespace

Survey take_survey(const Kernels& kernels, Shape shape, const uint8_t* chunk, const uint8_t* base) {
  uint8_t sample[kMaxWidth][kSampleSize];
  const size_t size = std::min(shape.count, kSampleSize);
  for (size_t taken = 0; taken < size; taken += kRunLength) {
    const size_t start = size == shape.count ? taken : start_of_run(taken / kRunLength, shape.count);
    const Shape run{std::min(kRunLength, size - taken), shape.width, shape.transform};
    Planes planes;
    for (size_t p = 0; p < kMaxWidth; ++p) planes[p] = sample[p] + taken;
    kernels.split(run, chunk + start * shape.width, base ? base + start * shape.width : nullptr, planes);
  }

  Survey survey{};
  uint8_t any_bits[kSampleSize] = {};
  for (size_t p = 0; p < shape.width; ++p) {
    survey.entropy[p] = entropy(sample[p], size);
    for (size_t i = 0; i < size; ++i) any_bits[i] |= sample[p][i];
  }
  const auto zeros = std::count(any_bits, any_bits + size, 0);
  survey.nonzero = 1 - static_cast<double>(zeros) / static_cast<double>(size);
  return survey;
}

}  // namespace p2psync::codec
