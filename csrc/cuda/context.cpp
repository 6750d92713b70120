#include "cuda/context.h"

#include <utility>

namespace p2psync::cuda {

Context::Context(std::shared_ptr<const Driver> driver, int ordinal) : driver_(std::move(driver)) {
  driver_->cuDeviceGet(&device_, ordinal);
  driver_->cuDevicePrimaryCtxRetain(&handle_, device_);
}

Context::~Context() {
  if (!driver_->forked()) driver_->cuDevicePrimaryCtxRelease_v2.unchecked(device_);
}

Context::Scope::Scope(const Context& context) : driver_(context.driver()) {
  driver_.cuCtxPushCurrent_v2(context.handle_);
  driver_.cuThreadExchangeStreamCaptureMode.unchecked(&capture_mode_);  // fails only for an invalid mode
}

Context::Scope::~Scope() {
  CUctx_st* popped = nullptr;
  driver_.cuThreadExchangeStreamCaptureMode.unchecked(&capture_mode_);
  driver_.cuCtxPopCurrent_v2.unchecked(&popped);
}

}  // namespace p2psync::cuda
