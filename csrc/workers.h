// Threads that last for one transfer. None outlives the call, so the process stays safe to fork.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace p2psync {

class Workers {
 public:
  using Task = std::function<void(size_t)>;

  // `limit` counts the calling thread. The others start when there is work for them.
  explicit Workers(size_t limit) : limit_(limit) {}
  ~Workers();

  // Calls task(0) to task(count - 1), which must not throw, and returns when all have finished.
  void run(size_t count, const Task& task);

 private:
  void grow(size_t helpers) noexcept;
  void help();
  void take_tasks(const Task& task, size_t count);

  const size_t limit_;
  std::vector<std::thread> helpers_;
  std::atomic<size_t> next_{0};

  std::mutex mutex_;  // guards all below
  std::condition_variable posted_, finished_;
  const Task* task_ = nullptr;
  size_t count_ = 0;
  size_t busy_ = 0;
  bool stopping_ = false;
};

}  // namespace p2psync
