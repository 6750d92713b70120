// Gather and scatter for tensors on GPUs.
#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/device.h"
#include "plan.h"
#include "workers.h"

namespace p2psync::cuda {

// One device's share of a transfer.
struct Job {
  const Device& device;
  CUstream_st* caller;
  bool waits;  // for the caller's stream; if not, only for what earlier transfers waited for
  Plan plan;
};

class Transfer {
 public:
  // Waits for its turn at the ring, which all the devices must share, and orders itself after the callers'
  // streams. Moves no bytes yet.
  Transfer(Direction direction, Window window, const std::vector<Job>& jobs, size_t threads);

  // No device touches the tensors or the buffer after this, whether or not `run` threw.
  ~Transfer();

  // Returns when every byte has arrived, so whatever the caller queues next, on any stream, comes after.
  void run();

 private:
  struct InFlight {
    const Device& device;
    Batch batch;
  };

  void submit(size_t slot, const Device& device, Backlog& backlog);
  void retire(size_t slot);

  const Direction direction_;
  const std::vector<Job>& jobs_;
  Ring& ring_;
  const std::lock_guard<std::mutex> turn_;
  const bool direct_;
  Workers workers_;
  std::array<std::optional<InFlight>, kSlots> in_flight_;
};

}  // namespace p2psync::cuda
