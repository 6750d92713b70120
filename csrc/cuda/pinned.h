// Pinned host memory, within a budget. Every device can reach it at its host address.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cuda/context.h"
#include "piece.h"

namespace p2psync::cuda {

class PinnedBudget : public std::enable_shared_from_this<PinnedBudget> {
 public:
  class Block {
   public:
    Block(std::shared_ptr<PinnedBudget> budget, Context::Owned<void> memory, u64 size);
    ~Block();

    char* data() const { return static_cast<char*>(memory_.get()); }
    u64 size() const { return size_; }

   private:
    const std::shared_ptr<PinnedBudget> budget_;
    const Context::Owned<void> memory_;
    const u64 size_;
  };

  explicit PinnedBudget(u64 limit) : limit_(limit) {}

  // Null if `size` exceeds what is left of the budget. Throws DriverError if the driver refuses.
  std::unique_ptr<Block> pin(const Context& context, u64 size);

  // The same for memory that is mapped already, and that must stay so for as long as the block lives.
  std::unique_ptr<Block> pin_in_place(const Context& context, char* data, u64 size);

  bool contains(const char* data, u64 size) const;
  u64 limit() const { return limit_; }
  u64 used() const;

 private:
  const u64 limit_;
  std::mutex pinning_;  // held for as long as the driver takes, which can be seconds

  mutable std::mutex mutex_;           // guards all below
  std::map<const char*, u64> blocks_;  // each one's start and size
  u64 used_ = 0;
};

}  // namespace p2psync::cuda
