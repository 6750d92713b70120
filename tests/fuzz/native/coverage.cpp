// Lets gcc's instrumentation guide libFuzzer. gcc only calls a function in each block, where clang keeps the
// counters that libFuzzer reads. This file must not be instrumented itself.
#include <cstddef>
#include <cstdint>

extern "C" {
void __sanitizer_cov_8bit_counters_init(uint8_t* begin, uint8_t* end);
void __sanitizer_cov_pcs_init(const uintptr_t* begin, const uintptr_t* end);
void __real___sanitizer_cov_trace_const_cmp4(uint32_t constant, uint32_t value);
void __real___sanitizer_cov_trace_const_cmp8(uint64_t constant, uint64_t value);
int LLVMFuzzerRunDriver(int* count, char*** arguments, int (*check)(const uint8_t*, size_t));
int check_codec(const uint8_t* data, size_t size);
}

namespace {

constexpr unsigned kBits = 13;
constexpr size_t kCounters = size_t{1} << kBits;
uint8_t counters[kCounters];
uintptr_t places[2 * kCounters];  // libFuzzer wants an address and flags for each counter
size_t previous;

}  // namespace

// Counts the edge from the block before to this one. libFuzzer has a function of this name, which refuses.
extern "C" void __wrap___sanitizer_cov_trace_pc() {
  const auto place = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  const size_t block = (place - reinterpret_cast<uintptr_t>(counters)) * 0x9E3779B97F4A7C15 >> (64 - kBits);
  ++counters[block ^ previous];
  previous = block >> 1;
}

// libFuzzer tries the operands of the last 32 comparisons in its inputs. The bounds of loops would crowd out
// the ones that chance cannot find, so it is told only of large constants.
extern "C" void __wrap___sanitizer_cov_trace_const_cmp4(uint32_t constant, uint32_t value) {
  if (constant > UINT8_MAX) __real___sanitizer_cov_trace_const_cmp4(constant, value);
}
extern "C" void __wrap___sanitizer_cov_trace_const_cmp8(uint64_t constant, uint64_t value) {
  if (constant > UINT8_MAX) __real___sanitizer_cov_trace_const_cmp8(constant, value);
}
extern "C" void __wrap___sanitizer_cov_trace_cmp4(uint32_t, uint32_t) {}
extern "C" void __wrap___sanitizer_cov_trace_cmp8(uint64_t, uint64_t) {}

// Only gcc reports comparisons of floats.
extern "C" void __sanitizer_cov_trace_cmpf(float, float) {}
extern "C" void __sanitizer_cov_trace_cmpd(double, double) {}

int main(int count, char** arguments) {
  __sanitizer_cov_8bit_counters_init(counters, counters + kCounters);
  __sanitizer_cov_pcs_init(places, places + 2 * kCounters);
  return LLVMFuzzerRunDriver(&count, &arguments, [](const uint8_t* data, size_t size) {
    previous = 0;
    return check_codec(data, size);
  });
}
