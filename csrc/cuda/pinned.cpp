#include "cuda/pinned.h"

#include <iterator>
#include <utility>

namespace p2psync::cuda {

PinnedBudget::Block::Block(std::shared_ptr<PinnedBudget> budget, Context::Owned<void> memory, u64 size)
    : budget_(std::move(budget)), memory_(std::move(memory)), size_(size) {
  std::lock_guard lock(budget_->mutex_);
  budget_->blocks_.emplace(data(), size_);
  budget_->used_ += size_;
}

PinnedBudget::Block::~Block() {
  if (memory_.get_deleter().context->driver().forked()) return;  // a thread of the parent may hold the mutex
  std::lock_guard lock(budget_->mutex_);
  budget_->blocks_.erase(data());
  budget_->used_ -= size_;
}

std::unique_ptr<PinnedBudget::Block> PinnedBudget::pin(const Context& context, u64 size) {
  std::lock_guard lock(pinning_);
  if (size > limit_ - used()) return nullptr;
  const Context::Scope scope(context);
  void* memory = nullptr;
  context.driver().cuMemHostAlloc(&memory, size, kHostAllocPortable | kHostAllocDeviceMap);
  return std::make_unique<Block>(shared_from_this(), context.own(memory, context.driver().cuMemFreeHost),
                                 size);
}

std::unique_ptr<PinnedBudget::Block> PinnedBudget::pin_in_place(const Context& context, char* data,
                                                                u64 size) {
  const Driver& driver = context.driver();
  std::lock_guard lock(pinning_);
  if (size > limit_ - used()) return nullptr;
  int same_address = 0;
  driver.cuDeviceGetAttribute(&same_address, kAttributeHostPointerForRegistered, context.device());
  if (!same_address) throw DriverError("the device cannot reach registered memory at its host address");
  const Context::Scope scope(context);
  driver.cuMemHostRegister_v2(data, size, kHostRegisterPortable | kHostRegisterDeviceMap);
  return std::make_unique<Block>(shared_from_this(), context.own<void>(data, driver.cuMemHostUnregister),
                                 size);
}

bool PinnedBudget::contains(const char* data, u64 size) const {
  std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return false;
  const auto [start, length] = *std::prev(after);
  return data + size <= start + length;
}

u64 PinnedBudget::used() const {
  std::lock_guard lock(mutex_);
  return used_;
}

}  // namespace p2psync::cuda
