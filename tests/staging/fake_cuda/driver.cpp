// A stand-in for libcuda. It returns errors where the driver would, and complains of what merely does harm.
#include "cuda/driver.h"

#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <iterator>
#include <utility>
#include <vector>

#include "machine.h"

using namespace fake;
using namespace p2psync::cuda;
using p2psync::Piece;

extern "C" {
#define DECLARE(symbol, ...) Result symbol(__VA_ARGS__);
P2PSYNC_DRIVER_FUNCTIONS(DECLARE)
void p2psync_pack(const Piece*);
void p2psync_unpack(const Piece*);
}

Machine& fake::machine() {
  static Machine* const instance = new Machine;  // never destroyed: handles may be released at exit
  return *instance;
}

char* Machine::resolve(int device, const void* address, u64 size, const char* what) {
  const char* first = static_cast<const char*>(address);
  const auto after = allocations.upper_bound(first);
  if (after != allocations.begin()) {
    const auto& [start, allocation] = *std::prev(after);
    if (allocation.device == device && first + size <= start + allocation.size) {
      return allocation.bytes + (first - start);
    }
  }
  complaints += std::string(what) + ": not in live " + (device == kHost ? "pinned" : "device") + " memory\n";
  return nullptr;
}

namespace {

constexpr Result kInvalidValue = 1, kOutOfMemory = 2, kInvalidDevice = 101, kInvalidContext = 201,
                 kInvalidHandle = 400, kNotFound = 500, kIllegalAddress = 700, kAlreadyRegistered = 712;

// Counted like a call: each wait for one of torch's streams, by the host or through an event.
constexpr char kCallersWaits[] = "waits";

Machine& state = machine();
thread_local std::vector<int> context_stack;
thread_local int capture_mode = 0;

// Counts the call, and fails it if a test asked for that.
Result planted_fault(const char* name) {
  ++state.calls[name];
  const auto found = state.faults.find(name);
  if (found == state.faults.end()) return kSuccess;
  Fault& fault = found->second;
  if (--fault.countdown == 0 && fault.interrupt) std::raise(SIGINT);
  return fault.countdown <= 0 ? fault.result : kSuccess;
}

#define ENTER()                            \
  const std::lock_guard lock(state.mutex); \
  if (const Result result = planted_fault(__func__)) return result

#define ENTER_CONTEXT()                                                                       \
  ENTER();                                                                                    \
  if (context_stack.empty()) return kInvalidContext;                                          \
  if (capture_mode != kCaptureModeRelaxed) complain(__func__, "could break a graph capture"); \
  [[maybe_unused]] const int device = context_stack.back()

void complain(const char* call, const char* harm) {
  state.complaints += std::string(call) + " " + harm + "\n";
}

CUstream_st& stream_on(int device, CUstream_st* stream) {
  return stream ? *stream : state.default_streams[device];
}

template <class T>
Result open_handle(T** handle, std::deque<T>& all, T value) {
  *handle = &all.emplace_back(std::move(value));
  state.open_handles.insert(*handle);
  return kSuccess;
}

Result close_handle(const void* handle) {
  if (!state.open_handles.erase(handle)) complain("a handle", "was released twice");
  return kSuccess;
}

char* map(u64 size, int protection) {
  return static_cast<char*>(mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

char* allocate(int device, u64 size) {
  char* bytes = map(size, PROT_READ | PROT_WRITE);
  std::memset(bytes, 0xCD, size);  // so that nothing can rely on fresh memory being zero
  char* address = device == kHost ? bytes : map(size, PROT_NONE);
  state.allocations[address] = {device, size, bytes};
  return address;
}

void release(char* address) {
  const Allocation allocation = state.allocations.extract(address).mapped();
  munmap(allocation.bytes, allocation.size);
  if (allocation.device != kHost) munmap(address, allocation.size);
}

void queue_copy(CUstream_st& stream, int to_device, void* to, int from_device, const void* from, u64 size) {
  stream.queue.push_back([=] {
    char* target = state.resolve(to_device, to, size, "a copy's target");
    const char* source = state.resolve(from_device, from, size, "a copy's source");
    if (!target || !source) return;
    std::memcpy(target, source, size);
    if (state.corrupt_copies) target[size / 2] ^= 1;
  });
}

}  // namespace

extern "C" {

Result cuInit(unsigned) {
  ENTER();
  return kSuccess;
}

Result cuGetErrorName(int result, const char** name) {
  static const std::map<int, const char*> names = {{kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
                                                   {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
                                                   {kIllegalAddress, "CUDA_ERROR_ILLEGAL_ADDRESS"}};
  if (!names.count(result)) return kInvalidValue;
  *name = names.at(result);
  return kSuccess;
}

Result cuDeviceGet(int* device, int ordinal) {
  ENTER();
  *device = ordinal;
  return 0 <= ordinal && ordinal < kDevices ? kSuccess : kInvalidDevice;
}

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  ENTER();
  *value = attribute == kAttributeCapabilityMajor
               ? 9
               : attribute == kAttributeUnifiedAddressing || attribute == kAttributeHostPointerForRegistered;
  return kSuccess;
}

Result cuDevicePrimaryCtxRetain(CUctx_st** context, int device) {
  ENTER();
  *context = &state.contexts[device];
  ++(*context)->retained;
  ++state.calls["context " + std::to_string(device)];
  return kSuccess;
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER();
  --state.contexts[device].retained;
  return kSuccess;
}

Result cuCtxPushCurrent_v2(CUctx_st* context) {
  ENTER();
  if (context->retained <= 0) return kInvalidContext;
  if (!context_stack.empty()) complain(__func__, "found a context left current");
  context_stack.push_back(static_cast<int>(context - state.contexts));
  return kSuccess;
}

Result cuCtxPopCurrent_v2(CUctx_st**) {
  ENTER();
  if (context_stack.empty()) return kInvalidContext;
  if (capture_mode != 0) complain(__func__, "found the capture mode left changed");
  context_stack.pop_back();
  return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Result cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
  ENTER_CONTEXT();
  if (flags != (kHostAllocPortable | kHostAllocDeviceMap)) complain(__func__, "is not portable and mapped");
  if (size > state.largest_pin) return kOutOfMemory;
  *memory = allocate(kHost, size);
  state.open_handles.insert(*memory);
  return kSuccess;
}

Result cuMemFreeHost(void* memory) {
  ENTER_CONTEXT();
  release(static_cast<char*>(memory));
  return close_handle(memory);
}

Result cuMemHostRegister_v2(void* memory, size_t size, unsigned flags) {
  ENTER_CONTEXT();
  if (flags != (kHostRegisterPortable | kHostRegisterDeviceMap))
    complain(__func__, "is not portable and mapped");
  if (size > state.largest_pin) return kOutOfMemory;
  char* bytes = static_cast<char*>(memory);
  const auto after = state.allocations.lower_bound(bytes + size);
  if (after != state.allocations.begin()) {
    const auto& [start, allocation] = *std::prev(after);
    if (start + allocation.size > bytes) return kAlreadyRegistered;
  }
  state.allocations[bytes] = {kHost, size, bytes};
  state.open_handles.insert(memory);
  return kSuccess;
}

Result cuMemHostUnregister(void* memory) {
  ENTER_CONTEXT();
  if (msync(memory, 1, MS_ASYNC) != 0) complain(__func__, "came after the memory was unmapped");
  state.allocations.erase(static_cast<char*>(memory));
  return close_handle(memory);
}

Result cuStreamCreate(CUstream_st** stream, unsigned flags) {
  ENTER_CONTEXT();
  if (flags != kStreamNonBlocking) complain(__func__, "would serialise with the default stream");
  return open_handle(stream, state.streams, {device});
}

Result cuStreamDestroy_v2(CUstream_st* stream) {
  ENTER();
  return close_handle(stream);
}

Result cuStreamIsCapturing(CUstream_st* stream, int* status) {
  ENTER_CONTEXT();
  *status = stream_on(device, stream).capturing;
  return kSuccess;
}

Result cuStreamSynchronize(CUstream_st* stream) {
  ENTER_CONTEXT();
  stream->run_until(stream->queued());
  return kSuccess;
}

Result cuStreamWaitEvent(CUstream_st* stream, CUevent_st* event, unsigned) {
  ENTER_CONTEXT();
  stream->queue.push_back([recorded = *event] { recorded.wait(); });
  return kSuccess;
}

Result cuEventCreate(CUevent_st** event, unsigned flags) {
  ENTER_CONTEXT();
  if (!(flags & kEventBlockingSync)) complain(__func__, "would spin a core while waiting");
  return open_handle(event, state.events, {device});
}

Result cuEventDestroy_v2(CUevent_st* event) {
  ENTER();
  return close_handle(event);
}

Result cuEventRecord(CUevent_st* event, CUstream_st* handle) {
  ENTER_CONTEXT();
  CUstream_st& stream = stream_on(device, handle);
  if (stream.device != event->device) return kInvalidHandle;
  if (!state.open_handles.count(&stream)) ++state.calls[kCallersWaits];
  *event = {event->device, &stream, stream.queued()};
  return kSuccess;
}

Result cuEventSynchronize(CUevent_st* event) {
  ENTER_CONTEXT();
  event->wait();
  return kSuccess;
}

Result cuMemcpyDtoHAsync_v2(void* to, DevicePointer from, size_t size, CUstream_st* stream) {
  ENTER_CONTEXT();
  if (stream->device != device) return kInvalidHandle;
  queue_copy(*stream, kHost, to, device, reinterpret_cast<void*>(from), size);
  return kSuccess;
}

Result cuMemcpyHtoDAsync_v2(DevicePointer to, const void* from, size_t size, CUstream_st* stream) {
  ENTER_CONTEXT();
  if (stream->device != device) return kInvalidHandle;
  queue_copy(*stream, device, reinterpret_cast<void*>(to), kHost, from, size);
  return kSuccess;
}

Result cuModuleLoadData(CUmod_st** module, const void*) {
  ENTER_CONTEXT();
  return open_handle(module, state.modules, {{device, p2psync_pack}, {device, p2psync_unpack}});
}

Result cuModuleUnload(CUmod_st* module) {
  ENTER_CONTEXT();
  return close_handle(module);
}

Result cuModuleGetFunction(CUfunc_st** function, CUmod_st* module, const char* name) {
  ENTER_CONTEXT();
  const std::map<std::string, CUfunc_st*> functions = {{"p2psync_pack", &module->pack},
                                                       {"p2psync_unpack", &module->unpack}};
  if (!functions.count(name)) return kNotFound;
  *function = functions.at(name);
  return kSuccess;
}

Result cuLaunchKernel(CUfunc_st* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      CUstream_st* stream, void** arguments, void** extra) {
  ENTER_CONTEXT();
  if (function->device != device || stream->device != device) return kInvalidHandle;
  const bool flat = grid_y * grid_z * block_y * block_z == 1;
  if (!flat || grid_x == 0 || block_x == 0 || block_x > 1024 || shared_bytes || extra) return kInvalidValue;
  const Piece* table = *static_cast<const Piece**>(arguments[0]);
  stream->queue.push_back([=] { run_kernel(*function, table, grid_x, block_x); });
  return kSuccess;
}

// What the test harness calls. The first group plays torch's part.

char* fake_allocate(int device, u64 size, char** bytes) {
  const std::lock_guard lock(state.mutex);
  char* address = allocate(device, size);
  *bytes = state.allocations[address].bytes;
  return address;
}

void fake_free(char* address) {
  const std::lock_guard lock(state.mutex);
  release(address);
}

CUstream_st* fake_create_stream(int device) {
  const std::lock_guard lock(state.mutex);
  return &state.streams.emplace_back(CUstream_st{device});
}

void fake_queue_copy(int device, CUstream_st* stream, void* to, const void* from, u64 size) {
  const std::lock_guard lock(state.mutex);
  queue_copy(stream_on(device, stream), device, to, device, from, size);
}

void fake_synchronize(int device, CUstream_st* handle) {
  const std::lock_guard lock(state.mutex);
  CUstream_st& stream = stream_on(device, handle);
  ++state.calls[kCallersWaits];
  stream.run_until(stream.queued());
}

void fake_start_capture(CUstream_st* stream) {
  stream->capturing = true;
}

void fake_plant(const char* call, long countdown, int result, bool interrupt) {
  state.faults[call] = {countdown, result, interrupt};
}

void fake_limit_pinning(u64 largest) {
  state.largest_pin = largest;
}

void fake_corrupt_copies() {
  state.corrupt_copies = true;
}

long fake_calls(const char* call) {
  const std::lock_guard lock(state.mutex);
  return state.calls[call];
}

// Work that is still queued on streams made through the driver API.
long fake_unfinished() {
  const std::lock_guard lock(state.mutex);
  long count = 0;
  for (CUstream_st& stream : state.streams) {
    if (state.open_handles.count(&stream)) count += static_cast<long>(stream.queue.size());
  }
  return count;
}

long fake_open_handles() {
  const std::lock_guard lock(state.mutex);
  long count = static_cast<long>(state.open_handles.size());
  for (const CUctx_st& context : state.contexts) count += context.retained;
  return count;
}

const char* fake_complaints() {
  return state.complaints.c_str();
}

void fake_reset() {
  const std::lock_guard lock(state.mutex);
  for (CUstream_st& stream : state.default_streams) stream.queue.clear();
  state.calls.clear();
  state.faults.clear();
  state.largest_pin = ~u64{0};
  state.corrupt_copies = false;
  state.complaints.clear();
}

}  // extern "C"
