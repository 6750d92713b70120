// What one stager's devices share: the driver, the pinned budget and the ring.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "cuda/device.h"

namespace p2psync::cuda {

class Runtime {
 public:
  Runtime(const std::string& library, u64 pinned_limit);

  // The compute capability as NVRTC names it: 90 for 9.0.
  int architecture(int ordinal) const;

  // The first device pins the ring, and the last one to die frees it.
  std::unique_ptr<Device> open(int ordinal, const std::string& image);

  PinnedBudget& budget() const { return *budget_; }

 private:
  const std::shared_ptr<const Driver> driver_;
  const std::shared_ptr<PinnedBudget> budget_;
  std::mutex mutex_;  // guards ring_
  std::weak_ptr<Ring> ring_;
};

}  // namespace p2psync::cuda
