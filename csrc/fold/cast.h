// Converting floats from one dtype to another, with the bits that torch gives for every number.
#pragma once

#include <cstddef>
#include <string_view>

namespace p2psync::fold {

// The dtypes are bfloat16, float16 or float32. Throws std::invalid_argument unless the sizes, in bytes, are
// those of equally many elements.
void cast(std::string_view from, const char* source, size_t source_size, std::string_view to, char* out,
          size_t out_size);

}  // namespace p2psync::fold
