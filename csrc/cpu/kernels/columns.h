// Reads a row of an affine weight, with one column or one group in each lane.
#pragma once

#include "grid.h"

namespace dynquant::DYNQUANT_ISA {

// For each column of a block, where its field lies in a plane.
template <int kWidth>
struct Fields {
  uint32_t word[kBlock] = {}, shift[kBlock] = {};

  constexpr Fields() {
    for (int quad = 0; quad < 8; ++quad) {
      for (int byte = 0; byte < 4; ++byte) {
        word[column_of(quad, byte)] = quad / (8 / kWidth);
        shift[column_of(quad, byte)] = 8 * byte + kWidth * (quad % (8 / kWidth));
      }
    }
  }
};

template <int kWidth>
DYNQUANT_OP U plane_columns(const uint32_t* plane, int column) {
  static constexpr Fields<kWidth> kFields;
  const U words = pick_words<kWidth>(plane, load<U>(kFields.word + column));
  return words >> load<U>(kFields.shift + column) & ((1u << kWidth) - 1);
}

// The codes of a block from `column` on, less the middle one.
template <int kBits>
DYNQUANT_OP F signed_codes(const uint32_t* block, int column) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  U code = plane_columns<kLow>(block, column);
  if constexpr (kHigh > 0) code |= plane_columns<kHigh>(block + kLow, column) << kLow;
  return to_float(I(code) - (1 << (kBits - 1)));
}

// A row's groups as floats, each array padded to whole vectors.
DYNQUANT_OP void decode_row_groups(const Weight& w, int64_t row, float* scales, float* centres) {
  const size_t size = w.wide ? 4 : 2, total = size * w.groups_per_row * w.experts * w.n;
  const float row_scale = float_from_bits(uint32_t(w.row_scale[row]) << 16);
  for (int group = 0; group < w.groups_per_row; group += kLanes) {
    const size_t offset = (row * w.groups_per_row + group) * size;
    const void* from = w.groups + offset;
    U padded{};
    if (offset + kLanes * size > total) from = memcpy(&padded, from, total - offset);
    const Grid grid = w.wide ? decode_wide(load<U>(from)) : decode_compact(load_shorts(from), w.bits);
    store(scales + group, grid.scale * row_scale);
    store(centres + group, grid.centre);
  }
}

}  // namespace dynquant::DYNQUANT_ISA
