#include "cuda/driver.h"

#include <dlfcn.h>
#include <unistd.h>

namespace p2psync::cuda {
namespace {

template <class Function>
void resolve(void* library, Function& function) {
  function.unchecked = reinterpret_cast<decltype(function.unchecked)>(dlsym(library, function.name));
  if (!function.unchecked) throw DriverError(std::string("the CUDA driver lacks ") + function.name);
}

}  // namespace

Driver::Driver(const std::string& library) : process_(getpid()) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw DriverError(std::string("cannot load the CUDA driver: ") + dlerror());
#define P2PSYNC_RESOLVE(symbol, ...) resolve(handle, symbol);
  P2PSYNC_DRIVER_FUNCTIONS(P2PSYNC_RESOLVE)
#undef P2PSYNC_RESOLVE
  cuInit(0);
}

void Driver::check(const char* call, Result result) const {
  if (result == kSuccess) return;
  const char* name = nullptr;
  const bool known = cuGetErrorName.unchecked(result, &name) == kSuccess;
  throw DriverError(call + std::string(" failed with ") + (known ? name : "error " + std::to_string(result)));
}

int Driver::attribute(int ordinal, int which) const {
  int device = 0, value = 0;
  cuDeviceGet(&device, ordinal);
  cuDeviceGetAttribute(&value, which, device);
  return value;
}

bool Driver::forked() const {
  return getpid() != process_;
}

}  // namespace p2psync::cuda
