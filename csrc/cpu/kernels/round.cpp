// Rounds activations to bytes, with one block in each lane.
#include "matmul.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int kSpan = kLanes * kBlock;

int64_t padded_columns(const Weight& w) { return ceil_div(w.k, kSpan) * kSpan; }

// A token as floats in stored order, times the column scale, with zeros up to a whole span.
void stage(const Weight& w, int64_t expert, const uint32_t* source, const void* x, Dtype dtype, float* out) {
  const int64_t k = w.k, columns = padded_columns(w);
  if (w.perm) {
    float* const plain = out + columns;
    if (dtype != Dtype::kFloat32) {
      for (int64_t column = 0; column < k; column += kLanes)
        store(plain + column, load_floats(x, column, k, dtype));
      x = plain;
    }
    gather(static_cast<const float*>(x), source, k, out);
    x = out;
    dtype = Dtype::kFloat32;
  }
  const uint16_t* const col_scale = w.col_scale ? w.col_scale + expert * k : nullptr;
  for (int64_t column = 0; column < columns; column += kLanes) {
    F values = load_floats(x, column, k, dtype);
    if (col_scale) values *= load_floats(col_scale, column, k, Dtype::kBFloat16);
    store(out + column, values);
  }
}

// Rounds the first `count` blocks of a span, storing them `stride` apart.
void round_span(const float* span, int count, int stride, RoundedBlock* out) {
  U values[kBlock];
  for (int column = 0; column < kBlock; column += kLanes) {
    load_transposed(reinterpret_cast<const char*>(span + column), kBlock * sizeof(float), values + column);
  }
  // Compared as integers, NaN and infinity win, and reach the outputs through the scale.
  I largest = I(splat(0x1p-119f));
  DYNQUANT_UNROLL for (const U value : values) {
    const I size = I(value & 0x7fffffff);
    largest = size > largest ? size : largest;
  }
  const F scale = F(largest) * (1.0f / 127), inverse = 127 / F(largest);
  U quads[8], total{};
  DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) {
    U bytes{};
    DYNQUANT_UNROLL for (int byte = 0; byte < 4; ++byte) {
      const U rounded = U(fma(F(values[column_of(quad, byte)]), inverse, splat(kRounder)));
      bytes |= (rounded & 0xff) << 8 * byte;
      total += rounded;
    }
    // Whatever a block with NaN rounds to, it must not overflow a 16-bit sum.
    quads[quad] = largest < 0x7f800000 ? bytes : U{};
  }
  const F sum = to_float(I(total - kBlock * U(splat(kRounder)))) * scale;
  for (int lane = 0; lane < count; ++lane, out += stride) {
    DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) out->quads[quad] = quads[quad][lane];
    out->scale = scale[lane];
    out->sum = sum[lane];
  }
}

}  // namespace

size_t rounding_bytes(const Weight& w) { return (w.perm ? 3 : 1) * padded_columns(w) * sizeof(float); }

void round_tokens(const Weight& w, const Product& product, const Batch& batch, int begin, int end,
                  void* scratch) {
  float* const staged = static_cast<float*>(scratch);
  uint32_t* const source = w.perm ? static_cast<uint32_t*>(scratch) + 2 * padded_columns(w) : nullptr;
  if (w.perm) {
    const uint32_t k = w.k, *const perm = reinterpret_cast<const uint32_t*>(w.perm) + batch.expert * k;
    for (size_t column = 0; column < k; ++column)
      source[column] = perm[column] < k - 1 ? perm[column] : k - 1;
  }
  for (int token = begin; token < end; ++token) {
    const int64_t offset = batch.rows[token] / product.slots * w.k * size_of(product.dtype);
    stage(w, batch.expert, source, static_cast<const char*>(product.x) + offset, product.dtype, staged);
    for (int64_t block = 0; block < w.blocks; block += kLanes) {
      round_span(staged + block * kBlock, lesser(kLanes, w.blocks - block), batch.tokens,
                 batch.x + block * batch.tokens + token);
    }
  }
}

}  // namespace dynquant::DYNQUANT_ISA
