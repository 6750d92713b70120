// Compiles only if csrc/cuda/driver.h agrees with the real cuda.h.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/driver.h"

namespace p2psync::cuda {

// A type as driver.h spells it: with int for each of the header's enums.
template <class T, class = void>
struct Plain {
  using Type = T;
};

template <class T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using Type = int;
};

template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};

template <class Returned, class... Parameters>
struct Plain<Returned(Parameters...)> {
  using Type = typename Plain<Returned>::Type(typename Plain<Parameters>::Type...);
};

// cuda.h redirects a superseded symbol to its successor with a macro, which EXPANDED reveals.
#define SPELLING(symbol) #symbol
#define EXPANDED(symbol) SPELLING(symbol)
#define CHECK(symbol, ...)                                                                      \
  static_assert(std::is_same_v<Plain<decltype(::symbol)>::Type, Result(__VA_ARGS__)>, #symbol); \
  static_assert(std::string_view(#symbol) == EXPANDED(symbol), #symbol " is superseded");
P2PSYNC_DRIVER_FUNCTIONS(CHECK)

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kAttributeUnifiedAddressing == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
static_assert(kAttributeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kAttributeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kAttributeHostPointerForRegistered ==
              CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kEventBlockingSync == CU_EVENT_BLOCKING_SYNC);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kHostAllocPortable == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kHostRegisterPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kHostRegisterDeviceMap == CU_MEMHOSTREGISTER_DEVICEMAP);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);

}  // namespace p2psync::cuda
