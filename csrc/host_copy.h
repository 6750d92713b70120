// Gather and scatter for tensors in host memory.
#pragma once

#include <vector>

#include "piece.h"
#include "workers.h"

namespace p2psync {

// Moves every piece, spread over the workers. A gather also zeroes the padding after each tensor.
void copy_on_host(Direction direction, const std::vector<Piece>& pieces, Workers& workers);

}  // namespace p2psync
