// One gather or scatter, over the host and any number of GPUs.
#pragma once

#include <vector>

#include "cuda/transfer.h"
#include "plan.h"

namespace p2psync {

// Returns, or throws cuda::DriverError, only once nothing touches the tensors or the window any more.
void copy(Direction direction, Window window, const Plan& host, const std::vector<cuda::Job>& jobs,
          size_t threads);

}  // namespace p2psync
