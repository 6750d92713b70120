#include "cuda/ring.h"

#include <utility>

namespace p2psync::cuda {
namespace {

// A slot must hold enough to pay for waking the host's threads to copy it.
constexpr u64 kLargestSlot = 16 << 20;
constexpr u64 kSmallestSlot = 128 << 10;

// The table's share of a slot: room for some 10,000 pieces in the largest.
constexpr u64 kTableDivisor = 32;
static_assert(kSmallestSlot / kTableDivisor >= sizeof(Piece) + kMaxRank * sizeof(Axis), "any piece must fit");

std::unique_ptr<PinnedBudget::Block> pin_slots(PinnedBudget& budget, const Context& context) {
  std::string reason = "pinned_limit leaves no room for the ring";
  for (u64 slot = kLargestSlot; slot >= kSmallestSlot; slot /= 2) {
    if (kSlots * slot > budget.limit() / 2) continue;
    try {
      if (auto block = budget.pin(context, kSlots * slot)) return block;
    } catch (const DriverError& error) {
      reason = error.what();
    }
  }
  throw DriverError(reason);
}

}  // namespace

Ring::Ring(std::shared_ptr<PinnedBudget> budget, const Context& context)
    : budget_(std::move(budget)), block_(pin_slots(*budget_, context)) {}

Slot Ring::slot(size_t index) const {
  const u64 size = block_->size() / kSlots;
  const u64 table_size = size / kTableDivisor;
  char* start = block_->data() + index * size;
  return {start, table_size, start + table_size, size - table_size};
}

}  // namespace p2psync::cuda
