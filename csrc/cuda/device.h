// One GPU's side streams, events and kernel.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cuda/batch.h"
#include "cuda/context.h"
#include "cuda/ring.h"

namespace p2psync::cuda {

// Only the holder of the ring's mutex may order, submit and wait.
class Device {
 public:
  // `image` is pack.cu as a cubin or PTX, or empty to do without the kernel.
  Device(std::shared_ptr<const Context> context, std::shared_ptr<Ring> ring, const std::string& image);

  const Context& context() const { return *context_; }
  Ring& ring() const { return *ring_; }
  bool has_kernel() const { return module_ != nullptr; }
  bool is_capturing(CUstream_st* stream) const;

  // Makes later batches wait for all that is queued on the caller's stream now.
  void order_after(CUstream_st* caller) const;

  void submit(size_t slot, Direction direction, const Batch& batch) const;

  // Sleeps until the batch that was last submitted for `slot` has finished.
  void wait(size_t slot) const;

  // Waits for all that was queued, even by a submit that failed half-way.
  void drain() const noexcept;

 private:
  // Each slot has a stream of its own, so that one batch's work fills the pauses in another's.
  struct Lane {
    Context::Owned<CUstream_st> stream;
    Context::Owned<CUevent_st> finished;
  };

  Context::Owned<CUevent_st> create_event() const;
  void load_kernel(const std::string& image);

  const std::shared_ptr<const Context> context_;
  const Driver& driver_;
  const std::shared_ptr<Ring> ring_;
  std::vector<Lane> lanes_;
  Context::Owned<CUevent_st> caller_ready_;
  Context::Owned<CUmod_st> module_;
  CUfunc_st* pack_ = nullptr;
  CUfunc_st* unpack_ = nullptr;
};

}  // namespace p2psync::cuda
