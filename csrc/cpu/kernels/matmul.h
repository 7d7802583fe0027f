// The two steps of a product, which matmul.cpp deals out to threads.
#pragma once

#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

// One token alone takes tiles of a single vector, which stream from memory more evenly.
constexpr int kTileRows = kBatchVectors * kLanes;
// A tile's sums for this many tokens stay in the first-level cache.
constexpr int kBatchTokens = 128;
// Tokens that one call rounds.
constexpr int kRoundingTokens = 16;

// One bit for each token of a batch, in a few blocks. A call of `round_tokens` writes only its own part.
constexpr int kMarkedBlocks = 8;
struct Marks {
  uint16_t tokens[kBatchTokens / kRoundingTokens][kMarkedBlocks];
};

// Tokens that meet the same matrix. For a trellis, trellis/product.cpp lays out the memory from `x` on.
struct Batch {
  int64_t expert;
  const int64_t* rows;  // [tokens] of the output
  int tokens;
  RoundedBlock* x;  // [blocks, tokens]
  // An outlier leaves the rest of its block few levels or none. What such a block lost is rounded again.
  RoundedBlock* remainders;  // [blocks, tokens], where marked
  Marks* marks;              // [blocks / kMarkedBlocks]
};

// The memory behind a batch's last three pointers, which is at most `tokens` times that for one token.
DYNQUANT_OP size_t batch_bytes(int64_t blocks, int64_t tokens) {
  return 2 * blocks * tokens * sizeof(RoundedBlock) + ceil_div(blocks, kMarkedBlocks) * sizeof(Marks);
}

DYNQUANT_OP Batch make_batch(const Weight& w, int64_t expert, const int64_t* rows, int tokens, void* memory) {
  Marks* const marks = static_cast<Marks*>(memory);
  RoundedBlock* const x = reinterpret_cast<RoundedBlock*>(marks + ceil_div(w.blocks, kMarkedBlocks));
  return {expert, rows, tokens, x, x + int64_t(w.blocks) * tokens, marks};
}

size_t rounding_bytes(const Weight& w);
// Fills in one part of the batch's tokens, with the permutation and the column scale applied. If `finely`,
// every block gets a remainder.
void round_tokens(const Weight& w, const Product& product, const Batch& batch, int part, bool finely,
                  void* scratch);

// Writes the batch's outputs from `begin` to `end`.
void multiply_tiles(const Weight& w, const Product& product, const Batch& batch, int64_t begin, int64_t end);

}  // namespace dynquant::DYNQUANT_ISA
