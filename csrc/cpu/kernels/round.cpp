// Rounds activations to bytes, with one block in each lane.
#include "matmul.h"
#include "trellis.h"
#include "trellis/product.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int kSpan = kLanes * kBlock;
// A block has an outlier if its largest value is this many times the token's ordinary size. Just below that,
// rounding adds about 3.5% of error to the block's other values.
constexpr float kOutlier = 12;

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

// Lane b of `values[c]` is column c of block b.
DYNQUANT_OP void load_span(const float* span, U* values) {
  for (int column = 0; column < kBlock; column += kLanes) {
    load_transposed(reinterpret_cast<const char*>(span + column), kBlock * sizeof(float), values + column);
  }
}

// Magnitudes of each block, as bits. Compared as integers, NaN and infinity win, and reach the outputs
// through the scale.
struct Sizes {
  I largest;
  // The smallest of four parts' maxima, which a few outliers do not move. Parts of zeros do not count.
  U ordinary;
};

DYNQUANT_OP Sizes measure(const U* values) {
  I maxima[4] = {};
  DYNQUANT_UNROLL for (int column = 0; column < kBlock; ++column) {
    const I size = I(values[column] & 0x7fffffff);
    I& maximum = maxima[column / 2 % 4];
    maximum = size > maximum ? size : maximum;
  }
  I largest = I(splat(0x1p-119f));
  U below = ~U{};
  DYNQUANT_UNROLL for (const I maximum : maxima) {
    largest = maximum > largest ? maximum : largest;
    below = U(maximum) - 1 < below ? U(maximum) - 1 : below;
  }
  return {largest, below + 1};
}

// Stores the blocks of the lanes that are set in `lanes`, `stride` apart.
DYNQUANT_OP void round_span(const U* values, I largest, unsigned lanes, int stride, RoundedBlock* out) {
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
  for (; lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    RoundedBlock& block = out[lane * stride];
    DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) block.quads[quad] = quads[quad][lane];
    block.scale = scale[lane];
    block.sum = sum[lane];
  }
}

// Rounds a token, and returns the geometric mean of its blocks' ordinary sizes.
float round_blocks(const float* staged, int64_t blocks, int stride, RoundedBlock* out) {
  constexpr int kDropped = 20;  // a float's leading bits are near enough its logarithm
  I logarithms{}, counted{};
  for (int64_t block = 0; block < blocks; block += kLanes) {
    U values[kBlock];
    load_span(staged + block * kBlock, values);
    const Sizes sizes = measure(values);
    round_span(values, sizes.largest, (1u << lesser(kLanes, blocks - block)) - 1, stride,
               out + block * stride);
    logarithms += I(sizes.ordinary >> kDropped);
    counted -= sizes.ordinary != 0;
  }
  uint32_t total = 0, count = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += logarithms[lane], count += counted[lane];
  return count ? float_from_bits(total / count << kDropped) : 1;
}

// Rounds what `round_blocks` left of some blocks of a span.
void round_remainders(const float* span, unsigned lanes, int stride, RoundedBlock* out) {
  U values[kBlock];
  load_span(span, values);
  const F largest = F(measure(values).largest), scale = largest * (1.0f / 127), inverse = 127 / largest;
  for (U& value : values) value = U(fma(kRounder - fma(F(value), inverse, splat(kRounder)), scale, F(value)));
  round_span(values, measure(values).largest, lanes, stride, out);
}

}  // namespace

size_t rounding_bytes(const Weight& w) { return (w.perm ? 3 : 1) * padded_columns(w) * sizeof(float); }

void round_tokens(const Weight& w, const Product& product, const Batch& batch, int part, bool finely,
                  void* scratch) {
  float* const staged = static_cast<float*>(scratch);
  uint32_t* const source = w.perm ? static_cast<uint32_t*>(scratch) + 2 * padded_columns(w) : nullptr;
  if (w.perm) {
    const uint32_t k = w.k, *const perm = reinterpret_cast<const uint32_t*>(w.perm) + batch.expert * k;
    for (size_t column = 0; column < k; ++column)
      source[column] = perm[column] < k - 1 ? perm[column] : k - 1;
  }
  for (int i = 0; i * kMarkedBlocks < w.blocks; ++i)
    memset(batch.marks[i].tokens[part], 0, sizeof *Marks::tokens);
  const int begin = part * kRoundingTokens, tokens = batch.tokens;
  for (int token = begin; token < lesser(tokens, begin + kRoundingTokens); ++token) {
    const int64_t offset = batch.rows[token] / product.slots * w.k * size_of(product.dtype);
    stage(w, batch.expert, source, static_cast<const char*>(product.x) + offset, product.dtype, staged);
    if (trellis::is_trellis(w)) {
      round_trellis_token(w, batch, token, staged);
      continue;
    }
    const float ordinary = round_blocks(staged, w.blocks, tokens, batch.x + token);
    const float coarsest = finely ? 0 : ordinary * (kOutlier / 127);
    for (int64_t first = 0; first < w.blocks; first += kLanes) {
      unsigned lanes = 0;
      for (int64_t block = first; block < lesser(w.blocks, first + kLanes); ++block) {
        if (batch.x[block * tokens + token].scale > coarsest) {
          lanes |= 1u << (block - first);
          batch.marks[block / kMarkedBlocks].tokens[part][block % kMarkedBlocks] |= 1u << (token - begin);
        }
      }
      if (lanes)
        round_remainders(staged + first * kBlock, lanes, tokens, batch.remainders + first * tokens + token);
    }
  }
}

}  // namespace dynquant::DYNQUANT_ISA
