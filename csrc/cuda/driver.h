// The part of the CUDA driver API that staging uses, found at run time.
//
// It is declared by hand so that building needs no CUDA toolkit; tests/staging/check_driver.cpp compares
// every declaration with cuda.h.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <stdexcept>
#include <string>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace p2psync::cuda {

using Result = int;
using DevicePointer = unsigned long long;

constexpr Result kSuccess = 0;
constexpr int kAttributeUnifiedAddressing = 41;
constexpr int kAttributeCapabilityMajor = 75;
constexpr int kAttributeCapabilityMinor = 76;
constexpr int kAttributeHostPointerForRegistered = 91;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kCaptureStatusNone = 0;
constexpr unsigned kEventBlockingSync = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kHostAllocPortable = 1;
constexpr unsigned kHostAllocDeviceMap = 2;
constexpr unsigned kHostRegisterPortable = 1;
constexpr unsigned kHostRegisterDeviceMap = 2;
constexpr unsigned kStreamNonBlocking = 1;

// Each function's symbol and parameters. All return a Result.
#define P2PSYNC_DRIVER_FUNCTIONS(X)                                                                   \
  X(cuCtxPopCurrent_v2, CUctx_st**)                                                                   \
  X(cuCtxPushCurrent_v2, CUctx_st*)                                                                   \
  X(cuDeviceGet, int*, int)                                                                           \
  X(cuDeviceGetAttribute, int*, int, int)                                                             \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                                \
  X(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                                        \
  X(cuEventCreate, CUevent_st**, unsigned)                                                            \
  X(cuEventDestroy_v2, CUevent_st*)                                                                   \
  X(cuEventRecord, CUevent_st*, CUstream_st*)                                                         \
  X(cuEventSynchronize, CUevent_st*)                                                                  \
  X(cuGetErrorName, int, const char**)                                                                \
  X(cuInit, unsigned)                                                                                 \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    CUstream_st*, void**, void**)                                                                     \
  X(cuMemcpyDtoHAsync_v2, void*, DevicePointer, size_t, CUstream_st*)                                 \
  X(cuMemcpyHtoDAsync_v2, DevicePointer, const void*, size_t, CUstream_st*)                           \
  X(cuMemFreeHost, void*)                                                                             \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                         \
  X(cuMemHostRegister_v2, void*, size_t, unsigned)                                                    \
  X(cuMemHostUnregister, void*)                                                                       \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                                         \
  X(cuModuleLoadData, CUmod_st**, const void*)                                                        \
  X(cuModuleUnload, CUmod_st*)                                                                        \
  X(cuStreamCreate, CUstream_st**, unsigned)                                                          \
  X(cuStreamDestroy_v2, CUstream_st*)                                                                 \
  X(cuStreamIsCapturing, CUstream_st*, int*)                                                          \
  X(cuStreamSynchronize, CUstream_st*)                                                                \
  X(cuStreamWaitEvent, CUstream_st*, CUevent_st*, unsigned)                                           \
  X(cuThreadExchangeStreamCaptureMode, int*)

class DriverError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Driver {
 public:
  // Calling one throws a DriverError that names it. Clean-up code, which cannot throw, uses `unchecked`.
  template <class... Parameters>
  struct Function {
    void operator()(Parameters... arguments) const { driver->check(name, unchecked(arguments...)); }

    const Driver* driver;
    const char* name;
    Result (*unchecked)(Parameters...) = nullptr;
  };

  // Loads and initialises the driver. It stays loaded, since it starts threads of its own.
  explicit Driver(const std::string& library);
  Driver(const Driver&) = delete;

  void check(const char* call, Result result) const;
  int attribute(int ordinal, int which) const;

  // A forked child inherits the handles but not the driver's state, so it must not even release them.
  bool forked() const;

#define P2PSYNC_DECLARE(symbol, ...) Function<__VA_ARGS__> symbol{this, #symbol};
  P2PSYNC_DRIVER_FUNCTIONS(P2PSYNC_DECLARE)
#undef P2PSYNC_DECLARE

 private:
  const pid_t process_;
};

}  // namespace p2psync::cuda
