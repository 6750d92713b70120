#include "workers.h"

#include <algorithm>
#include <exception>

namespace p2psync {

Workers::~Workers() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Workers::run(size_t count, const Task& task) {
  if (count == 0) return;
  {
    std::lock_guard lock(mutex_);
    task_ = &task;
    count_ = count;
    next_ = 0;
  }
  posted_.notify_all();
  grow(std::min(limit_, count) - 1);
  take_tasks(task, count);

  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return busy_ == 0; });
}

void Workers::grow(size_t helpers) noexcept {
  try {
    while (helpers_.size() < helpers) helpers_.emplace_back([this] { help(); });
  } catch (const std::exception&) {
    // A process at its thread limit copies with the threads that it has.
  }
}

void Workers::help() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return stopping_ || next_ < count_; });
    if (stopping_) return;
    const Task& task = *task_;
    const size_t count = count_;
    ++busy_;
    lock.unlock();
    take_tasks(task, count);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

void Workers::take_tasks(const Task& task, size_t count) {
  for (size_t index = next_++; index < count; index = next_++) task(index);
}

}  // namespace p2psync
