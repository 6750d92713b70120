// What a small sample says about how well a chunk's planes will compress.
#pragma once

#include "codec/kernels.h"

namespace p2psync::codec {

struct Survey {
  double nonzero;                         // the share of elements; with a base, of those that changed
  std::array<double, kMaxWidth> entropy;  // of each plane, in bits per byte
};

// Takes microseconds, whatever the size of the chunk, which must not be empty.
Survey take_survey(const Kernels& kernels, Shape shape, const uint8_t* chunk, const uint8_t* base);

}  // namespace p2psync::codec
