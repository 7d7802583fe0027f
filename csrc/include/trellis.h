// The trellis encoding (docs/format.md), described once for the CPU and the CUDA kernels.
// dynquant_hf/format/stream.py and rotation.py have the same numbers.
#pragma once

#include "format.h"

namespace dynquant::trellis {

// A weight's window is the last bits of its row's stream, up to and including its own code.
constexpr int kWindow = 12;
constexpr uint32_t kWindowMask = (1u << kWindow) - 1;
// A level is the sum of the four bytes of `window * multiplier`, less this.
constexpr int kMiddle = 510;
// The most columns that one Hadamard transform mixes.
constexpr int kSpan = 256;
// The most columns in one search.
constexpr int kMaxColumns = 96;

// A trellis weight has codes, row scales and signed column scales, and nothing else.
DYNQUANT_INLINE bool is_trellis(const Weight& w) { return w.codes && !w.groups; }

DYNQUANT_INLINE constexpr uint32_t multiplier(int bits) {
  constexpr uint32_t kMultipliers[] = {2564791475u, 846641851u, 4088622001u, 2184198333u, 3415432947u};
  return kMultipliers[bits - 2];
}

// What stands in for the word before a row's first. Only its top bits are read.
DYNQUANT_INLINE constexpr uint32_t lead_word(int bits) {
  constexpr uint32_t kFirstWindows[] = {404, 2920, 240, 1632, 512};
  return kFirstWindows[bits - 2] << (32 - kWindow);
}

DYNQUANT_INLINE constexpr int level(uint32_t window, int bits) {
  const uint32_t hash = window * multiplier(bits);
  return int((hash & 255) + (hash >> 8 & 255) + (hash >> 16 & 255) + (hash >> 24)) - kMiddle;
}

// The size of the transforms for a row of `k` columns.
DYNQUANT_INLINE constexpr int span(int k) {
  int size = kSpan;
  while (size > k) size /= 2;
  return size;
}

// Whether position `i` of the last, overlapping transform is negated before it.
DYNQUANT_INLINE constexpr bool is_negated(uint32_t i) {
  i &= i >> 1, i ^= i >> 4, i ^= i >> 2, i ^= i >> 1;
  return i & 1;
}

}  // namespace dynquant::trellis
