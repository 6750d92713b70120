// The pinned slots that every transfer goes round: while the devices work on some, the host works on another.
#pragma once

#include <memory>
#include <mutex>

#include "cuda/pinned.h"

namespace p2psync::cuda {

constexpr size_t kSlots = 4;

struct Slot {
  char* table;  // the kernel's pieces and axes
  u64 table_size;
  char* data;  // packed bytes on their way to or from a buffer that is not pinned
  u64 data_size;
};

class Ring {
 public:
  // Takes up to half the budget, and less if the driver refuses. Throws DriverError if too little is left.
  Ring(std::shared_ptr<PinnedBudget> budget, const Context& context);

  Slot slot(size_t index) const;
  const PinnedBudget& budget() const { return *budget_; }

  // Held for the whole of a transfer.
  std::mutex& mutex() { return mutex_; }

 private:
  const std::shared_ptr<PinnedBudget> budget_;
  const std::unique_ptr<PinnedBudget::Block> block_;
  std::mutex mutex_;
};

}  // namespace p2psync::cuda
