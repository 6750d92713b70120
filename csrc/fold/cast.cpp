#include "fold/cast.h"

#include <algorithm>
#include <stdexcept>

#include "fold/formats.h"

namespace p2psync::fold {
namespace {

// A loop of a fixed length over arrays of its own is one that compilers vectorise.
constexpr size_t kTile = 256;

template <class From, class To>
void convert(const char* source, size_t source_size, char* out, size_t out_size) {
  typename From::Stored given[kTile] = {};
  typename To::Stored made[kTile];
  const size_t count = out_size / sizeof *made;
  if (count * sizeof *made != out_size || count * sizeof *given != source_size)
    throw std::invalid_argument("the sizes do not fit the dtypes");
  for (size_t done = 0; done < count; done += kTile) {
    const size_t length = std::min(kTile, count - done);
    std::memcpy(given, source + done * sizeof *given, length * sizeof *given);
    for (size_t i = 0; i < kTile; ++i) made[i] = To::narrow(From::widen(given[i]));
    std::memcpy(out + done * sizeof *made, made, length * sizeof *made);
  }
}

template <class Work>
void with_format(std::string_view dtype, Work&& work) {
  if (dtype == "bfloat16") return work(BFloat16());
  if (dtype == "float16") return work(Float16());
  if (dtype == "float32") return work(Plain<float>());
  throw std::invalid_argument("the dtype cannot be cast");
}

}  // namespace

void cast(std::string_view from, const char* source, size_t source_size, std::string_view to, char* out,
          size_t out_size) {
  with_format(from, [&](auto given) {
    with_format(
        to, [&](auto made) { convert<decltype(given), decltype(made)>(source, source_size, out, out_size); });
  });
}

}  // namespace p2psync::fold
