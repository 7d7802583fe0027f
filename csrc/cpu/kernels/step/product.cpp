// A product of a decode step. An item is one tile of outputs for one batch of rows.
//
// Each worker normalises and rounds a batch for itself when it first needs it, which is cheaper than another
// phase.
#include "kernels/matmul.h"
#include "operations.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

using step::Finish, step::kMaxMatrices, step::Matrix;

constexpr int kBatchRows = 2 * kRoundingTokens;
// A worker takes at least this many weights, since each range starts with nothing prefetched.
constexpr int64_t kGrainWeights = 1 << 17;
// `_may_round` in cpu/backend.py. Below this, rounding errors do not average out.
constexpr int kNarrow = 16;

DYNQUANT_OP F activate(F x, Finish finish) {
  // Both are x times a sigmoid: (1 + tanh(u)) / 2 is the sigmoid of 2u.
  const F argument = finish == Finish::kSilu ? x : x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f));
  return x / (1 + exp(-argument));
}

class Multiplication {
 public:
  Multiplication(const step::Product& op, Memory& memory) : op_(op), gated_(op.finish >= Finish::kSilu) {
    const int64_t tokens = lesser(op.rows, kBatchRows);
    size_t staging = 0;
    for (int m = 0; m < op.count; ++m) {
      const Matrix& matrix = op.matrices[m];
      raw_[m] = memory.shared.take<float>(int64_t(op.rows) * matrix.n);
      low_[m] = memory.shared.take<float>(int64_t(op.rows) * matrix.rank);
      tiles_ += ceil_div(matrix.n, kTileRows);
      low_tiles_ += ceil_div(matrix.rank, kLanes);
      if (!matrix.packed.codes) continue;
      rounded_[m] = memory.own.take<char>(batch_bytes(matrix.packed.blocks, tokens));
      staging = greater(staging, rounding_bytes(matrix.packed));
    }
    if (gated_) tiles_ = ceil_div(op.width, kTileRows);
    staging_ = memory.own.take<char>(staging);
    x_ = memory.own.take<float>(tokens * op.k);
  }

  void run(Worker& worker) {
    // With experts, each row stands for a batch, which is empty unless the row is its first.
    const int64_t batches = op_.experts ? op_.rows : ceil_div(op_.rows, kBatchRows);
    share(worker, batches * low_tiles_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        open(item / low_tiles_);
        lower(item % low_tiles_);
      }
    });
    const int64_t grain =
        ceil_div(kGrainWeights, int64_t(kTileRows) * op_.k * lesser(batches > 1 ? 1 : op_.rows, 4));
    share(worker, batches * tiles_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin / tiles_; batch * tiles_ < end; ++batch) {
        open(batch);
        if (tokens_) do_tiles(greater(0, begin - batch * tiles_), lesser(tiles_, end - batch * tiles_));
      }
    });
  }

 private:
  // Finds the batch's rows and normalises their inputs.
  void open(int64_t batch) {
    if (batch == opened_) return;
    opened_ = batch;
    tokens_ = is_rounded_ = 0;
    if (op_.experts) {
      expert_ = op_.experts[batch];
      int64_t earlier = 0;
      for (int64_t row = 0; row < batch; ++row) earlier += op_.experts[row] == expert_;
      if (earlier % kBatchRows) return;
    }
    for (int64_t row = op_.experts ? batch : batch * kBatchRows; row < op_.rows && tokens_ < kBatchRows;
         ++row) {
      if (op_.experts && op_.experts[row] != expert_) continue;
      normalise(op_.norm, op_.x + row / op_.shares * op_.k, op_.k, x_ + int64_t(tokens_) * op_.k);
      rows_[tokens_++] = row;
    }
  }

  // One tile of the adapters' first factors, times their scale.
  void lower(int64_t tile) const {
    int m = 0;
    for (; tile * kLanes >= op_.matrices[m].rank; ++m) tile -= ceil_div(op_.matrices[m].rank, kLanes);
    const Matrix& matrix = op_.matrices[m];
    const int64_t rank = matrix.rank, begin = tile * kLanes, end = lesser(rank, begin + kLanes);
    float* const low = low_[m] + rows_[0] * rank;
    dot_rows(matrix.a, op_.k, begin, end, x_, tokens_, {low, rank, false});
    for (int t = 0; t < tokens_; ++t) {
      for (int64_t r = begin; r < end; ++r) low[t * rank + r] *= matrix.scale;
    }
  }

  void do_tiles(int64_t first, int64_t last) {
    int64_t begin = first * kTileRows, end = last * kTileRows;
    if (gated_) return do_gated(begin, lesser(end, op_.width));
    for (int64_t m = 0, offset = 0; m < op_.count; offset += op_.matrices[m++].n) {
      const int64_t n = op_.matrices[m].n, padded = ceil_div(n, kTileRows) * kTileRows;
      if (begin < n && end > 0) do_plain(m, greater(begin, 0), lesser(end, n), offset);
      begin -= padded;
      end -= padded;
    }
  }

  void do_plain(int m, int64_t begin, int64_t end, int64_t offset) {
    multiply(m, begin, end);
    for (int t = 0; t < tokens_; ++t) {
      float* const out = op_.out + rows_[t] * op_.width + offset;
      for (int64_t i = begin; i < end; i += kLanes) {
        const F y = result(m, t, i, end);
        store_floats(out, i, end,
                     op_.finish == Finish::kAdd ? fma(y, splat(op_.factor), load_floats(out, i, end)) : y);
      }
    }
  }

  // The second half is a matrix of its own, or the later rows of the only one.
  void do_gated(int64_t begin, int64_t end) {
    const int second = op_.count - 1;
    const int64_t shift = second ? 0 : op_.width;
    multiply(0, begin, end);
    multiply(second, begin + shift, end + shift);
    for (int t = 0; t < tokens_; ++t) {
      for (int64_t i = begin; i < end; i += kLanes) {
        const F y = activate(result(0, t, i, end), op_.finish) * result(second, t, i + shift, end + shift);
        store_floats(op_.out + rows_[t] * op_.width, i, end, y);
      }
    }
  }

  F result(int m, int token, int64_t index, int64_t end) const {
    const Matrix& matrix = op_.matrices[m];
    const F raw = load_floats(raw_[m] + rows_[token] * matrix.n, index, end);
    return matrix.bias.data ? raw + load_floats(matrix.bias.data, index, end, matrix.bias.dtype) : raw;
  }

  // Fills in some outputs of `raw_[m]`. Only a packed matrix without an adapter has rows that are not
  // adjacent.
  void multiply(int m, int64_t begin, int64_t end) {
    const Matrix& matrix = op_.matrices[m];
    float* const raw = raw_[m] + rows_[0] * matrix.n;
    if (matrix.packed.codes) {
      multiply_packed(m, begin, end);
    } else {
      dot_rows(matrix.floats, op_.k, begin, end, x_, tokens_, {raw, matrix.n, false});
    }
    if (matrix.rank) {
      dot_rows(matrix.b, matrix.rank, begin, end, low_[m] + rows_[0] * matrix.rank, tokens_,
               {raw, matrix.n, true});
    }
  }

  void multiply_packed(int m, int64_t begin, int64_t end) {
    const Weight& w = op_.matrices[m].packed;
    if (expert_ < 0 || expert_ >= w.experts) {  // as in a layer, no expert gives zeros
      for (int t = 0; t < tokens_; ++t)
        memset(raw_[m] + rows_[t] * w.n + begin, 0, (end - begin) * sizeof(float));
      return;
    }
    const Product product = {x_, nullptr, raw_[m], Dtype::kFloat32, op_.rows, nullptr, 1};
    if (!(is_rounded_ >> m & 1)) {
      int64_t inputs[kBatchRows];
      for (int t = 0; t < tokens_; ++t) inputs[t] = t;
      const Batch batch = make_batch(w, expert_, inputs, tokens_, rounded_[m]);
      for (int part = 0; part * kRoundingTokens < tokens_; ++part) {
        round_tokens(w, product, batch, part, lesser(w.n, w.k) < kNarrow, staging_);
      }
      is_rounded_ |= 1 << m;
    }
    multiply_tiles(w, product, make_batch(w, expert_, rows_, tokens_, rounded_[m]), begin, end);
  }

  const step::Product& op_;
  const bool gated_;
  int64_t tiles_ = 0, low_tiles_ = 0;  // of one batch
  float* raw_[kMaxMatrices];           // [rows, n], before the bias
  float* low_[kMaxMatrices];           // [rows, rank]
  char *rounded_[kMaxMatrices], *staging_;

  // The batch that this worker opened last.
  int64_t opened_ = -1, expert_ = 0, rows_[kBatchRows];
  int tokens_ = 0, is_rounded_ = 0;  // one bit for each matrix
  float* x_;                         // [tokens, k]
};

}  // namespace

void run_product(const step::Product& op, Memory& memory, Worker* worker) {
  Multiplication multiplication(op, memory);
  if (worker) multiplication.run(*worker);
}

}  // namespace dynquant::DYNQUANT_ISA
