// The two steps of a product, which matmul.cpp deals out to threads.
#pragma once

#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

// One token alone takes tiles of a single vector, which stream from memory more evenly.
constexpr int kTileRows = kBatchVectors * kLanes;
// A tile's sums for this many tokens stay in the first-level cache.
constexpr int kBatchTokens = 128;

// Tokens that meet the same matrix.
struct Batch {
  int64_t expert;
  const int64_t* rows;  // [tokens] of the output
  int tokens;
  RoundedBlock* x;  // [blocks, tokens]
};

size_t rounding_bytes(const Weight& w);
// Fills in some tokens of `batch.x`, with the permutation and the column scale applied.
void round_tokens(const Weight& w, const Product& product, const Batch& batch, int begin, int end,
                  void* scratch);

// Writes the batch's outputs from `begin`, a multiple of kTileRows, to `end`.
void multiply_tiles(const Weight& w, const Product& product, const Batch& batch, int64_t begin, int64_t end);

}  // namespace dynquant::DYNQUANT_ISA
