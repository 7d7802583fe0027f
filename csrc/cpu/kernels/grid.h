// The stored bytes of a group, one group in each lane.
#pragma once

#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

struct Grid {
  F scale, centre;
};

// From the low 16 bits of each lane.
DYNQUANT_OP Grid decode_compact(U stored, int bits) {
  return {F(((stored & 0xff) + kMinifloatBias) << kMinifloatShift),
          to_float(I(stored << 16) >> 24) * compact_centre(1, bits)};
}

DYNQUANT_OP Grid decode_wide(U stored) {
  uint16_t scales[kLanes], centres[kLanes];
  store_shorts(scales, stored & 0xffff);
  store_shorts(centres, stored >> 16);
  return {load_half(scales), load_half(centres)};
}

// These two take a grid that the encoding holds exactly.
DYNQUANT_OP U encode_compact(const Grid& grid, int bits) {
  const U centre = U(round_to_int(grid.centre * (1 / compact_centre(1, bits))));
  return ((U(grid.scale) >> kMinifloatShift) - kMinifloatBias) | (centre & 0xff) << 8;
}

DYNQUANT_OP U encode_wide(const Grid& grid) {
  uint16_t scales[kLanes], centres[kLanes];
  store_half(scales, grid.scale);
  store_half(centres, grid.centre);
  return load_shorts(scales) | load_shorts(centres) << 16;
}

}  // namespace dynquant::DYNQUANT_ISA
