#include "copy.h"

#include <future>

#include "host_copy.h"

namespace p2psync {

void copy(Direction direction, Window window, const Plan& host, const std::vector<cuda::Job>& jobs,
          size_t threads) {
  const auto copy_host_tensors = [&] {
    Workers workers(threads);
    copy_on_host(direction, host.pieces(), workers);
  };
  if (jobs.empty()) return copy_host_tensors();

  cuda::Transfer transfer(direction, window, jobs, threads);
  if (host.pieces().empty()) return transfer.run();

  // Beside the GPUs, or after them if no thread can start. The future's destructor waits if `run` throws.
  std::future<void> host_done = std::async(std::launch::async | std::launch::deferred, copy_host_tensors);
  transfer.run();
  host_done.get();
}

}  // namespace p2psync
