// The fake's model of a machine with GPUs. It is lazy: queued work runs only when a wait forces it to, so a
// missing wait gives wrong bytes every time.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "piece.h"

struct CUctx_st {
  int retained = 0;
};

struct CUstream_st {
  int device = 0;
  bool capturing = false;
  size_t finished = 0;
  std::deque<std::function<void()>> queue{};

  size_t queued() const { return finished + queue.size(); }

  void run_until(size_t position) {
    while (finished < position) {
      const auto work = std::move(queue.front());
      queue.pop_front();
      ++finished;
      work();
    }
  }
};

// A position in a stream.
struct CUevent_st {
  int device = 0;
  CUstream_st* stream = nullptr;
  size_t position = 0;

  void wait() const {
    if (stream) stream->run_until(position);
  }
};

struct CUfunc_st {
  int device;
  void (*kernel)(const p2psync::Piece*);
};

struct CUmod_st {
  CUfunc_st pack, unpack;
};

namespace fake {

using p2psync::u64;

constexpr int kDevices = 2;
constexpr int kHost = -1;

// Device memory has an address that faults when touched, and keeps its bytes elsewhere.
struct Allocation {
  int device;  // kHost for pinned memory
  u64 size;
  char* bytes;
};

// Makes the `countdown`th call from now, and all later ones, return `result`; or raises SIGINT at that call.
struct Fault {
  long countdown;
  int result;
  bool interrupt;
};

struct Machine {
  // The bytes behind [address, address + size), or null and a complaint if `device` does not own them all.
  char* resolve(int device, const void* address, u64 size, const char* what);

  std::mutex mutex;
  CUctx_st contexts[kDevices];
  CUstream_st default_streams[kDevices]{{0}, {1}};
  std::deque<CUstream_st> streams;
  std::deque<CUevent_st> events;
  std::deque<CUmod_st> modules;
  std::set<const void*> open_handles;
  std::map<const char*, Allocation> allocations;

  std::map<std::string, long> calls;
  std::map<std::string, Fault> faults;
  u64 largest_pin = ~u64{0};
  bool corrupt_copies = false;
  std::string complaints;
};

Machine& machine();

// Checks the launch's table, then runs the real kernel source over it, one thread at a time.
void run_kernel(const CUfunc_st& function, const p2psync::Piece* table, unsigned blocks, unsigned threads);

}  // namespace fake
