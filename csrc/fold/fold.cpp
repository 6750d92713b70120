#include "fold/fold.h"

#include <algorithm>
#include <cfenv>
#include <stdexcept>

#include "fold/formats.h"

namespace p2psync::fold {
namespace {

// Elements are folded so many at a time: that fits the first cache, and a fixed count is vectorised at -O2.
constexpr size_t kBlock = 256;

// How the elements of a format are meant.
enum class Kind { kReal, kComplex, kBool };

template <class Wide>
struct alignas(32) Block {
  Wide at[kBlock];
};

template <class Format>
void load(const char* __restrict from, size_t size, Block<typename Format::Wide>& to) {
  typename Format::Stored value;
  char padded[kBlock * sizeof value];
  if (size < sizeof padded) std::fill(std::copy_n(from, size, padded), std::end(padded), 0);
  const char* source = size < sizeof padded ? padded : from;
  for (size_t i = 0; i < kBlock; ++i) {
    std::memcpy(&value, source + i * sizeof value, sizeof value);
    to.at[i] = Format::widen(value);
  }
}

template <class Format>
void store(const Block<typename Format::Wide>& from, char* __restrict to, size_t size) {
  char padded[kBlock * sizeof(typename Format::Stored)];
  char* target = size < sizeof padded ? padded : to;
  for (size_t i = 0; i < kBlock; ++i) {
    const auto value = Format::narrow(from.at[i]);
    std::memcpy(target + i * sizeof value, &value, sizeof value);
  }
  if (size < sizeof padded) std::copy_n(padded, size, to);
}

template <class Wide, class Function>
void each(Block<Wide>& total, const Block<Wide>& next, Function function) {
  for (size_t i = 0; i < kBlock; ++i) total.at[i] = static_cast<Wide>(function(total.at[i], next.at[i]));
}

template <class T>
void combine_integers(Op op, Block<T>& total, const Block<T>& next) {
  using Wrapping = std::make_unsigned_t<decltype(+T{})>;
  if (op == Op::kSum) each(total, next, [](T a, T b) { return Wrapping(a) + Wrapping(b); });
  if (op == Op::kProduct) each(total, next, [](T a, T b) { return Wrapping(a) * Wrapping(b); });
  if (op == Op::kMin) each(total, next, [](T a, T b) { return b < a ? b : a; });
  if (op == Op::kMax) each(total, next, [](T a, T b) { return b > a ? b : a; });
  if (op == Op::kAnd) each(total, next, [](T a, T b) { return a & b; });
  if (op == Op::kOr) each(total, next, [](T a, T b) { return a | b; });
  if (op == Op::kXor) each(total, next, [](T a, T b) { return a ^ b; });
}

// `part` is the next share's part of the weight so far. Equal shares have themselves as their mean, also
// infinities and negative zeros.
template <class T>
void combine_mean(double part, Block<T>& total, const Block<T>& next) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const T forth = static_cast<T>(part), back = static_cast<T>(1 - part);
  const auto unless_equal = [](T a, T b, T mean) {
    return bit_cast<T>(choose(a == b, bit_cast<Bits>(a), bit_cast<Bits>(mean)));
  };
  if (part < 0.5) each(total, next, [=](T a, T b) { return unless_equal(a, b, a + (b - a) * forth); });
  if (part >= 0.5) each(total, next, [=](T a, T b) { return unless_equal(a, b, b - (b - a) * back); });
}

template <class T>
void combine_floats(Op op, Kind kind, double part, Block<T>& total, const Block<T>& next) {
  if (op == Op::kSum) each(total, next, [](T a, T b) { return a + b; });
  if (op == Op::kMin) each(total, next, [](T a, T b) { return (b < a) | (b != b) ? b : a; });
  if (op == Op::kMax) each(total, next, [](T a, T b) { return (b > a) | (b != b) ? b : a; });
  if (op == Op::kMean) combine_mean(part, total, next);
  if (op == Op::kProduct && kind == Kind::kReal) each(total, next, [](T a, T b) { return a * b; });
  for (size_t i = 0; op == Op::kProduct && kind == Kind::kComplex && i < kBlock; i += 2) {
    // Volatile, since GCC's vectoriser fuses this pattern's multiplications whatever -ffp-contract says.
    const volatile T ac = total.at[i] * next.at[i], bd = total.at[i + 1] * next.at[i + 1];
    const volatile T ad = total.at[i] * next.at[i + 1], bc = total.at[i + 1] * next.at[i];
    total.at[i] = ac - bd;
    total.at[i + 1] = ad + bc;
  }
}

template <class Format>
void fold_blocks(const Task& task, Kind kind) {
  using Wide = typename Format::Wide;
  constexpr size_t kBytes = kBlock * sizeof(typename Format::Stored);
  Block<Wide> total, next;
  for (size_t start = 0; start < task.size; start += kBytes) {
    const size_t size = std::min(kBytes, task.size - start);
    load<Format>(task.shares[0] + start, size, total);
    double weight = task.weights[0];
    for (size_t index = 1; index < task.shares.size(); ++index) {
      load<Format>(task.shares[index] + start, size, next);
      weight += task.weights[index];
      if constexpr (std::is_integral_v<Wide>) {
        combine_integers(task.op, total, next);
      } else {
        combine_floats(task.op, kind, task.weights[index] / weight, total, next);
      }
    }
    if (task.divisor != 1) {
      const auto by = static_cast<std::conditional_t<std::is_integral_v<Wide>, int64_t, Wide>>(task.divisor);
      for (Wide& value : total.at) value = static_cast<Wide>(value / by);
    }
    store<Format>(total, task.out + start, size);
  }
}

template <class Format>
__attribute__((flatten, noinline)) void portable(const Task& task, Kind kind) {
  fold_blocks<Format>(task, kind);
}

#ifdef __x86_64__
template <class Format>
__attribute__((flatten, noinline, target("avx2"))) void with_avx2(const Task& task, Kind kind) {
  fold_blocks<Format>(task, kind);
}
#endif

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

template <class Format, Kind kKind = Kind::kReal>
void run_as(Task& task, [[maybe_unused]] bool vectorised) {
  constexpr bool kIsInteger = std::is_integral_v<typename Format::Wide>;
  constexpr size_t kWidth = sizeof(typename Format::Stored) * (kKind == Kind::kComplex ? 2 : 1);
  const Op op = task.op;
  require(task.size % kWidth == 0, "the chunk is not a whole number of elements");
  require(kIsInteger ? op != Op::kMean : op != Op::kAnd && op != Op::kOr && op != Op::kXor,
          "the operation does not suit the dtype");
  require(kKind != Kind::kComplex || (op != Op::kMin && op != Op::kMax), "complex numbers have no order");
  require(!kIsInteger || task.divisor >= 1, "integers cannot be divided by a fraction");
  require(kKind != Kind::kBool || task.divisor == 1, "a bool cannot be divided");
  if (kKind == Kind::kBool && op == Op::kSum) task.op = Op::kOr;
  if (task.shares.size() == 1 && task.divisor == 1) {
    if (task.size) std::memmove(task.out, task.shares[0], task.size);
    return;
  }
  auto kernel = portable<Format>;
#ifdef __x86_64__
  if constexpr (!kIsInteger) {
    if (vectorised && __builtin_cpu_supports("avx2")) kernel = with_avx2<Format>;
  }
#endif
  // The script may have had subnormals flushed to zero on this thread, as torch.set_flush_denormal does.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  kernel(task, kKind);
  std::fesetenv(&callers);
}

constexpr std::pair<std::string_view, void (*)(Task&, bool)> kDtypes[] = {
    {"float32", run_as<Plain<float>>},
    {"bfloat16", run_as<BFloat16>},
    {"float16", run_as<Float16>},
    {"float64", run_as<Plain<double>>},
    {"uint8", run_as<Plain<uint8_t>>},
    {"int8", run_as<Plain<int8_t>>},
    {"int16", run_as<Plain<int16_t>>},
    {"int32", run_as<Plain<int32_t>>},
    {"int64", run_as<Plain<int64_t>>},
    {"bool", run_as<Plain<uint8_t>, Kind::kBool>},
    {"complex32", run_as<Float16, Kind::kComplex>},
    {"complex64", run_as<Plain<float>, Kind::kComplex>},
    {"complex128", run_as<Plain<double>, Kind::kComplex>},
    {"float8_e5m2", run_as<Float8E5M2>},
    {"float8_e4m3fn", run_as<Float8E4M3Fn>},
    {"float8_e5m2fnuz", run_as<Float8E5M2Fnuz>},
    {"float8_e4m3fnuz", run_as<Float8E4M3Fnuz>},
    {"float8_e8m0fnu", run_as<Float8E8M0>},
};

}  // namespace

void run(Task task, std::string_view dtype, bool vectorised) {
  for (const auto& [name, function] : kDtypes) {
    if (name == dtype) return function(task, vectorised);
  }
  throw std::invalid_argument("the dtype cannot be folded");
}

}  // namespace p2psync::fold
