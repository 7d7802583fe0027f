// What round.cpp and tile.cpp do otherwise for a trellis weight.
#pragma once

#include "kernels/matmul.h"

namespace dynquant::DYNQUANT_ISA {

// The vectors of rows in a tile for more than one token.
constexpr int kTrellisVectors = 2;

// Rotates `staged`, which is scaled and has zeros up to a whole block, and rounds it as the batch's `token`.
void round_trellis_token(const Weight& w, const Batch& batch, int token, float* staged);

// Sums the tile at `row` of the bank into `sums`, [tokens, vectors], and prefetches the next.
using MultiplyTile = void (*)(const Weight& w, const Batch& batch, int64_t row, F* sums);
MultiplyTile trellis_tile(int bits, int tokens);

}  // namespace dynquant::DYNQUANT_ISA
