// Attention for one new token. An item is a chunk of one key head's cache, read once for all the query heads
// that share it. A second phase joins the chunks.
#include "operations.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int kChunk = 128;
// Heads that are joined at a time.
constexpr int kJoinGrain = 8;

class Attention {
 public:
  Attention(const step::Attend& op, int index, Memory& memory)
      : op_(op),
        index_(index),
        size_(op.head_size),
        group_(op.heads / op.key_heads),
        end_(int64_t(op.held) + index + 1),
        start_(op.window ? greater(0, end_ - op.window) : 0),
        chunks_(ceil_div(end_ - start_, kChunk)),
        mixed_(memory.shared.take<float>(items() * group_ * size_)),
        totals_(memory.shared.take<Exponentials>(items() * group_)),
        queries_(memory.own.take<float>(group_ * size_)),
        key_(memory.own.take<float>(size_)),
        scores_(memory.own.take<float>(group_ * kChunk)),
        factors_(memory.own.take<float>(chunks_)) {}

  void run(Worker& worker) {
    share(worker, items(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) attend(item);
    });
    share(worker, int64_t(op_.rows) * op_.heads, kJoinGrain, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) join(head);
    });
  }

 private:
  int64_t items() const { return chunks_ * op_.rows * op_.key_heads; }

  int64_t first_of(int64_t item) const { return start_ + item % chunks_ * kChunk; }

  // Heads count through the queries, the keys and the values.
  const float* input(int64_t row, int64_t head) const {
    return op_.qkv + (row * (op_.heads + 2 * op_.key_heads) + head) * size_;
  }

  void rotate(const step::Norm& norm, int64_t row, int64_t head, float* out) const {
    normalise(norm, input(row, head), size_, out);
    if (!op_.rotary) return;
    const int half = op_.rotated / 2;
    const float *const cos = op_.rotary + (index_ * op_.rows + row) * 2 * op_.rotated, *const sin =
                                                                                           cos + op_.rotated;
    for (int d = 0; d < half; d += kLanes) {
      const auto at = [&](const float* array) { return load_floats(array, d, half); };
      const F first = at(out), second = at(out + half);
      store_floats(out, d, half, first * at(cos) - second * at(sin));
      store_floats(out + half, d, half, second * at(cos + half) + first * at(sin + half));
    }
  }

  // `pair` counts the key heads of all rows.
  void* cached(void* cache, int64_t pair, int64_t position) const {
    return static_cast<char*>(cache) + (pair * op_.capacity + position) * size_ * size_of(op_.dtype);
  }

  void append(const float* head, void* cache, int64_t pair) const {
    void* const to = cached(cache, pair, end_ - 1);
    for (int d = 0; d < size_; d += kLanes)
      store_floats(to, d, size_, load_floats(head, d, size_), op_.dtype);
  }

  void attend(int64_t item) {
    const int64_t pair = item / chunks_, row = pair / op_.key_heads, key_head = pair % op_.key_heads;
    const int64_t first = first_of(item), count = lesser(kChunk, end_ - first);
    if (pair != rotated_pair_) {
      for (int q = 0; q < group_; ++q)
        rotate(op_.query_norm, row, key_head * group_ + q, queries_ + q * size_);
      rotated_pair_ = pair;
    }
    if (first + count == end_) {
      rotate(op_.key_norm, row, op_.heads + key_head, key_);
      append(key_, op_.keys, pair);
      append(input(row, op_.heads + op_.key_heads + key_head), op_.values, pair);
    }
    // Reading the keys prefetches the values, and reading those prefetches the next item's keys.
    const void* const values = cached(op_.values, pair, first);
    const int64_t next = lesser(item + 1, items() - 1);
    dot_rows({cached(op_.keys, pair, first), op_.dtype}, size_, 0, count, queries_, group_,
             {scores_, kChunk, false}, values);
    for (int q = 0; q < group_; ++q) {
      float* const scores = scores_ + q * kChunk;
      scale(scores, count);
      if (op_.mask) hide(scores, row, first);
      totals_[item * group_ + q] = exponentiate(scores, count);
    }
    mix_rows({values, op_.dtype}, size_, count, scores_, kChunk, group_, mixed_ + item * group_ * size_,
             size_, cached(op_.keys, next / chunks_, first_of(next)));
  }

  void scale(float* scores, int64_t count) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      const F scaled = load_floats(scores, i, count) * op_.scale;
      store(scores + i, op_.cap ? op_.cap - 2 * op_.cap / (1 + exp(scaled * (2 / op_.cap))) : scaled);
    }
  }

  void hide(float* scores, int64_t row, int64_t first) const {
    const uint8_t* const seen = op_.mask + row * op_.held;
    const int64_t count = lesser(kChunk, op_.held - first);
    for (int64_t i = 0; i < count; ++i) scores[i] = seen[first + i] ? scores[i] : -kInfinity;
  }

  // `head` counts the query heads of all rows.
  void join(int64_t head) const {
    const int64_t first = head / group_ * chunks_ * group_ + head % group_;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk)
      factors_[chunk] = totals_[first + chunk * group_].largest;
    exponentiate(factors_, chunks_);
    float sum = 0;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk)
      sum += factors_[chunk] * totals_[first + chunk * group_].sum;
    for (int d = 0; d < size_; d += kLanes) {
      F total{};
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        total = fma(load_floats(mixed_ + (first + chunk * group_) * size_, d, size_), splat(factors_[chunk]),
                    total);
      }
      store_floats(op_.out + head * size_, d, size_, total / sum);
    }
  }

  const step::Attend& op_;
  const int64_t index_, size_, group_;
  const int64_t end_, start_, chunks_;  // of the positions that are seen
  float* const mixed_;                  // [items, group, size], before the division by the softmax's sum
  Exponentials* const totals_;          // [items, group]
  float *const queries_, *const key_, *const scores_, *const factors_;
  int64_t rotated_pair_ = -1;  // whose queries are in `queries_`
};

}  // namespace

void run_attend(const step::Attend& op, int index, Memory& memory, Worker* worker) {
  Attention attention(op, index, memory);
  if (worker) attention.run(*worker);
}

}  // namespace dynquant::DYNQUANT_ISA
