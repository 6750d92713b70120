// A device's primary context, which torch shares, and ownership of the handles made in it.
#pragma once

#include <memory>

#include "cuda/driver.h"

namespace p2psync::cuda {

class Context : public std::enable_shared_from_this<Context> {
 public:
  // Makes the context current in this thread for its lifetime. It also relaxes the thread's capture mode, or
  // waiting and pinning would invalidate a CUDA graph that another thread is capturing.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  template <class T>
  struct Releaser {
    void operator()(T* handle) const noexcept {
      if (context->driver().forked()) return;
      try {
        const Scope scope(*context);
        release(handle);
      } catch (const DriverError&) {
        // The context is gone, and its handles with it.
      }
    }

    std::shared_ptr<const Context> context;
    Result (*release)(T*);
  };

  // A driver handle that releases itself, and keeps its context alive until then.
  template <class T>
  using Owned = std::unique_ptr<T, Releaser<T>>;

  Context(std::shared_ptr<const Driver> driver, int ordinal);
  Context(const Context&) = delete;
  ~Context();

  const Driver& driver() const { return *driver_; }
  int device() const { return device_; }

  template <class T>
  Owned<T> own(T* handle, const Driver::Function<T*>& release) const {
    return Owned<T>(handle, {shared_from_this(), release.unchecked});
  }

 private:
  const std::shared_ptr<const Driver> driver_;
  int device_ = 0;
  CUctx_st* handle_ = nullptr;
};

}  // namespace p2psync::cuda
