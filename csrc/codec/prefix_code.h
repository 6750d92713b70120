// Canonical Huffman codes, for streams whose lowest bit comes first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <queue>
#include <stdexcept>
#include <vector>

namespace p2psync::codec {

// A decoder has a table of two to this power for each code, and they should all fit the CPU's first cache.
constexpr int kLongestCode = 11;
constexpr int kAbsent = -1;

// By symbol. The only symbol of a code has the length 0.
using Lengths = std::vector<int>;

// Huffman's lengths, as if no symbol that occurs were rarer than `least`.
inline Lengths huffman_lengths(const uint32_t* counts, size_t symbols, uint64_t least) {
  using Node = std::pair<uint64_t, size_t>;
  std::priority_queue<Node, std::vector<Node>, std::greater<>> lightest;
  for (size_t symbol = 0; symbol < symbols; ++symbol) {
    if (counts[symbol]) lightest.emplace(std::max<uint64_t>(counts[symbol], least), symbol);
  }
  std::vector<size_t> parents(symbols);  // 0 for none
  while (lightest.size() > 1) {
    const Node one = lightest.top(), other = (lightest.pop(), lightest.top());
    lightest.pop();
    parents[one.second] = parents[other.second] = parents.size();
    lightest.emplace(one.first + other.first, parents.size());
    parents.push_back(0);
  }
  Lengths depths(parents.size());
  for (size_t node = parents.size(); node-- > 0;) {
    depths[node] = parents[node] ? depths[parents[node]] + 1 : node < symbols && !counts[node] ? kAbsent : 0;
  }
  depths.resize(symbols);
  return depths;
}

// There are at most 2 ** (kLongestCode - 1) symbols, and at least one occurs.
inline Lengths choose_lengths(const uint32_t* counts, size_t symbols) {
  uint64_t total = 0;
  for (size_t symbol = 0; symbol < symbols; ++symbol) total += counts[symbol];
  for (uint64_t least = total >> kLongestCode;; least += least / 4 + 1) {
    Lengths lengths = huffman_lengths(counts, symbols, least);
    if (*std::max_element(lengths.begin(), lengths.end()) <= kLongestCode) return lengths;
  }
}

// Calls `visit` with each symbol and its code, first bit lowest. Throws std::invalid_argument unless every
// run of bits begins with exactly one code.
template <class Visit>
void for_each_code(const Lengths& lengths, Visit&& visit) {
  uint32_t next[kLongestCode + 2] = {};  // by length, aligned at the top of kLongestCode bits
  for (const int length : lengths) {
    if (length > kLongestCode) throw std::invalid_argument("a code is too long");
    if (length != kAbsent) next[length + 1] += 1u << (kLongestCode - length);
  }
  for (int length = 0; length <= kLongestCode; ++length) next[length + 1] += next[length];
  if (next[kLongestCode + 1] != 1u << kLongestCode) throw std::invalid_argument("a code is not complete");
  for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
    const int length = lengths[symbol];
    if (length == kAbsent) continue;
    uint32_t code = 0;
    for (int bit = 0; bit < length; ++bit) code |= (next[length] >> (kLongestCode - 1 - bit) & 1) << bit;
    next[length] += 1u << (kLongestCode - length);
    visit(symbol, code);
  }
}

}  // namespace p2psync::codec
