#include "cuda/transfer.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "host_copy.h"

namespace p2psync::cuda {
namespace {

bool devices_can_reach(Window window, const PinnedBudget& budget) {
  return reinterpret_cast<u64>(window.data) % kAlignment == 0 && budget.contains(window.data, window.size);
}

}  // namespace

Transfer::Transfer(Direction direction, Window window, const std::vector<Job>& jobs, size_t threads)
    : direction_(direction),
      jobs_(jobs),
      ring_(jobs.front().device.ring()),
      turn_(ring_.mutex()),
      direct_(devices_can_reach(window, ring_.budget())),
      workers_(threads) {
  // A gather must see the caller's queued writes, and a scatter must not overtake its queued reads.
  for (const Job& job : jobs_) {
    if (job.waits) job.device.order_after(job.caller);
  }
}

Transfer::~Transfer() {
  const auto busy = [](const std::optional<InFlight>& slot) { return slot.has_value(); };
  if (std::none_of(in_flight_.begin(), in_flight_.end(), busy)) return;
  for (const Job& job : jobs_) job.device.drain();
}

void Transfer::run() {
  // The devices take turns, so that all their links are busy at once.
  std::deque<std::pair<const Device*, Backlog>> turns;
  for (const Job& job : jobs_) turns.emplace_back(&job.device, Backlog(job.plan.pieces()));

  size_t batches = 0;
  for (; !turns.empty(); turns.pop_front()) {
    auto [device, backlog] = turns.front();
    if (backlog.empty()) continue;
    const size_t slot = batches++ % kSlots;
    retire(slot);
    submit(slot, *device, backlog);
    turns.emplace_back(device, backlog);
  }
  for (size_t i = 0; i < kSlots; ++i) retire((batches + i) % kSlots);
}

void Transfer::submit(size_t slot, const Device& device, Backlog& backlog) {
  const Route route{direction_, direct_, device.has_kernel()};
  const Batch& batch =
      in_flight_[slot].emplace(InFlight{device, Batch(backlog, ring_.slot(slot), route)}).batch;
  if (direction_ == Direction::kScatter) copy_on_host(direction_, batch.bounces(), workers_);
  device.submit(slot, direction_, batch);
}

void Transfer::retire(size_t slot) {
  std::optional<InFlight>& flight = in_flight_[slot];
  if (!flight) return;
  flight->device.wait(slot);
  if (direction_ == Direction::kGather) copy_on_host(direction_, flight->batch.bounces(), workers_);
  flight.reset();
}

}  // namespace p2psync::cuda
