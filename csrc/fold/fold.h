// Combining several shares of one chunk, element by element. The same shares give the same bits on any CPU.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace p2psync::fold {

enum class Op { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor, kMean };

struct Task {
  Op op;
  std::vector<const char*> shares;  // at least one. None needs to be aligned.
  std::vector<double> weights;      // for a mean: one for each share, and none zero
  double divisor;                   // positive
  char* out;                        // it may be one of the shares
  size_t size;                      // of each, in bytes
};

// `dtype` is torch's name. Throws std::invalid_argument if the operation or the size does not suit it.
void run(Task task, std::string_view dtype, bool vectorised);

}  // namespace p2psync::fold
