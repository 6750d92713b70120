#include "cuda/runtime.h"

namespace p2psync::cuda {

Runtime::Runtime(const std::string& library, u64 pinned_limit)
    : driver_(std::make_shared<Driver>(library)), budget_(std::make_shared<PinnedBudget>(pinned_limit)) {}

int Runtime::architecture(int ordinal) const {
  return 10 * driver_->attribute(ordinal, kAttributeCapabilityMajor) +
         driver_->attribute(ordinal, kAttributeCapabilityMinor);
}

std::unique_ptr<Device> Runtime::open(int ordinal, const std::string& image) {
  if (!driver_->attribute(ordinal, kAttributeUnifiedAddressing)) {
    throw DriverError("the device does not share the host's address space");
  }
  const auto context = std::make_shared<Context>(driver_, ordinal);
  std::lock_guard lock(mutex_);
  std::shared_ptr<Ring> ring = ring_.lock();
  if (!ring) ring_ = ring = std::make_shared<Ring>(budget_, *context);
  return std::make_unique<Device>(context, ring, image);
}

}  // namespace p2psync::cuda
