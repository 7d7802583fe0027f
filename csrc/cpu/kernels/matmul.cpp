// Splits a product into batches of tokens and spans of outputs. One task makes the whole sum for an output,
// in column order, so its bits depend neither on the threads nor on the other tokens.
#include "matmul.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// Batches are rounded and multiplied in waves of about this much memory.
constexpr int64_t kWaveBytes = 4 << 20;
// Below these, waking the threads costs more than it saves.
constexpr int64_t kThreadedProducts = 1 << 17, kThreadedActivations = 1 << 14;
// Spare tasks even out the threads, but each starts with nothing prefetched.
constexpr int64_t kTasksPerThread = 4, kSpareTaskProducts = 1 << 21;

// Sorts the output's rows by expert into `order`, and zeroes those without one. `ends` has room for each
// expert.
void route(const Weight& w, const Product& product, int64_t* order, int64_t* ends) {
  const size_t row_bytes = w.n * size_of(product.dtype);
  const auto expert_of = [&](int64_t row) { return product.experts ? uint64_t(product.experts[row]) : 0; };
  memset(ends, 0, w.experts * sizeof *ends);
  for (int64_t row = 0; row < product.rows; ++row) {
    if (expert_of(row) < uint64_t(w.experts) - 1) ++ends[expert_of(row) + 1];
  }
  for (int expert = 1; expert < w.experts; ++expert) ends[expert] += ends[expert - 1];
  for (int64_t row = 0; row < product.rows; ++row) {
    if (expert_of(row) < uint64_t(w.experts)) {
      order[ends[expert_of(row)]++] = row;
    } else {
      memset(static_cast<char*>(product.out) + row * row_bytes, 0, row_bytes);
    }
  }
}

void run_wave(int threads, const Weight& w, const Product& product, const Batch* batches, int64_t count,
              const Scratch& staging) {
  int64_t tokens = 0, largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    tokens += batches[i].tokens;
    largest = greater(largest, batches[i].tokens);
  }
  const int64_t parts = ceil_div(largest, kRoundingTokens);
  parallel_for(tokens * w.k < kThreadedActivations ? 1 : threads, count * parts,
               [&](int64_t task, int worker) {
                 const Batch& batch = batches[task / parts];
                 const int part = task % parts;
                 if (part * kRoundingTokens < batch.tokens)
                   round_tokens(w, product, batch, part, false, staging.part(worker));
               });

  const int64_t products = tokens * w.n * w.k;
  if (products < kThreadedProducts) threads = 1;
  const int64_t tasks = threads * lesser(kTasksPerThread, ceil_div(products, threads * kSpareTaskProducts));
  const int64_t wanted = threads == 1 ? 1 : ceil_div(tasks * largest, tokens);
  const int64_t span = ceil_div(ceil_div(w.n, kTileRows), wanted) * kTileRows, spans = ceil_div(w.n, span);
  parallel_for(threads, count * spans, [&](int64_t task, int) {
    const int64_t begin = task % spans * span;
    multiply_tiles(w, product, batches[task / spans], begin, lesser(w.n, begin + span));
  });
}

}  // namespace

void matmul(int threads, const Weight& w, const Product& product) {
  const int64_t token_bytes = w.blocks * sizeof(RoundedBlock);
  const int64_t wave_tokens = lesser(product.rows, greater(kBatchTokens, kWaveBytes / token_bytes));
  const Scratch indices((product.rows + w.experts) * sizeof(int64_t), 1), staging(rounding_bytes(w), threads);
  const Scratch wave(wave_tokens * (sizeof(Batch) + batch_bytes(w.blocks, 1)), 1);
  int64_t *const order = static_cast<int64_t*>(indices.part(0)), *const ends = order + product.rows;
  Batch* const batches = static_cast<Batch*>(wave.part(0));
  char* const rounded = reinterpret_cast<char*>(batches + wave_tokens);
  route(w, product, order, ends);

  int64_t position = 0, count = 0, filled = 0;
  for (int expert = 0; expert < w.experts; ++expert) {
    while (const int64_t left = ends[expert] - position) {
      const int64_t share = ceil_div(left, ceil_div(left, kBatchTokens));
      const int tokens = lesser(left, ceil_div(share, kTokensAtOnce) * kTokensAtOnce);
      if (filled + tokens > wave_tokens) {
        run_wave(threads, w, product, batches, count, staging);
        count = filled = 0;
      }
      batches[count++] =
          make_batch(w, expert, order + position, tokens, rounded + filled * batch_bytes(w.blocks, 1));
      position += tokens;
      filled += tokens;
    }
  }
  if (count) run_wave(threads, w, product, batches, count, staging);
}

}  // namespace dynquant::DYNQUANT_ISA
