#include "cuda/device.h"

#include <utility>

namespace p2psync::cuda {
namespace {

// With 16 bytes a thread, a block covers a page at each step.
constexpr unsigned kBlockThreads = 256;

}  // namespace

Device::Device(std::shared_ptr<const Context> context, std::shared_ptr<Ring> ring, const std::string& image)
    : context_(std::move(context)), driver_(context_->driver()), ring_(std::move(ring)) {
  const Context::Scope scope(*context_);
  caller_ready_ = create_event();
  for (size_t slot = 0; slot < kSlots; ++slot) {
    CUstream_st* stream = nullptr;
    driver_.cuStreamCreate(&stream, kStreamNonBlocking);
    auto owned = context_->own(stream, driver_.cuStreamDestroy_v2);
    lanes_.push_back({std::move(owned), create_event()});
  }
  if (!image.empty()) load_kernel(image);
}

Context::Owned<CUevent_st> Device::create_event() const {
  CUevent_st* event = nullptr;
  driver_.cuEventCreate(&event, kEventBlockingSync | kEventDisableTiming);  // else a wait spins a core
  return context_->own(event, driver_.cuEventDestroy_v2);
}

void Device::load_kernel(const std::string& image) {
  CUmod_st* module = nullptr;
  driver_.cuModuleLoadData(&module, image.c_str());
  module_ = context_->own(module, driver_.cuModuleUnload);
  driver_.cuModuleGetFunction(&pack_, module, "p2psync_pack");
  driver_.cuModuleGetFunction(&unpack_, module, "p2psync_unpack");
}

bool Device::is_capturing(CUstream_st* stream) const {
  const Context::Scope scope(*context_);
  int status = kCaptureStatusNone;
  driver_.cuStreamIsCapturing(stream, &status);
  return status != kCaptureStatusNone;
}

void Device::order_after(CUstream_st* caller) const {
  const Context::Scope scope(*context_);
  driver_.cuEventRecord(caller_ready_.get(), caller);
  for (const Lane& lane : lanes_) driver_.cuStreamWaitEvent(lane.stream.get(), caller_ready_.get(), 0);
}

void Device::submit(size_t slot, Direction direction, const Batch& batch) const {
  const Context::Scope scope(*context_);
  const bool gather = direction == Direction::kGather;
  CUstream_st* stream = lanes_[slot].stream.get();
  if (batch.table_rows() > 0) {
    const Piece* table = batch.table();
    void* arguments[] = {&table};
    driver_.cuLaunchKernel(gather ? pack_ : unpack_, batch.table_rows(), 1, 1, kBlockThreads, 1, 1, 0, stream,
                           arguments, nullptr);
  }
  for (const Piece& piece : batch.copies()) {
    const DevicePointer address = reinterpret_cast<DevicePointer>(piece.tensor) + piece.begin;
    if (gather) {
      driver_.cuMemcpyDtoHAsync_v2(piece.packed, address, piece.length, stream);
    } else {
      driver_.cuMemcpyHtoDAsync_v2(address, piece.packed, piece.length, stream);
    }
  }
  driver_.cuEventRecord(lanes_[slot].finished.get(), stream);
}

void Device::wait(size_t slot) const {
  const Context::Scope scope(*context_);
  driver_.cuEventSynchronize(lanes_[slot].finished.get());
}

void Device::drain() const noexcept {
  try {
    const Context::Scope scope(*context_);
    for (const Lane& lane : lanes_) driver_.cuStreamSynchronize.unchecked(lane.stream.get());
  } catch (const DriverError&) {
    // The context is gone, and its work with it.
  }
}

}  // namespace p2psync::cuda
