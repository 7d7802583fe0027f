// Products with a matrix of floats: a float layer, an adapter, or the keys and values of a cache.
#include "floats.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// Four vectors of the matrix meet three tokens, which fills AVX2's sixteen registers.
constexpr int kVectors = 4, kTokens = 3;
constexpr size_t kCacheLine = 64, kAhead = 2048;

template <typename Body>
DYNQUANT_OP void with_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat32) return body(std::integral_constant<Dtype, Dtype::kFloat32>{});
  if (dtype == Dtype::kFloat16) return body(std::integral_constant<Dtype, Dtype::kFloat16>{});
  body(std::integral_constant<Dtype, Dtype::kBFloat16>{});
}

// Calls `body(first, count)` for runs of at most kTokens, with the count as a type.
template <typename Body>
DYNQUANT_OP void in_runs(int tokens, const Body& body) {
  int first = 0;
  // Four go as two and two, since a token alone converts the matrix for the least use.
  for (; tokens - first >= kTokens && tokens - first != 4; first += kTokens) {
    body(first, std::integral_constant<int, kTokens>{});
  }
  for (; tokens - first >= 2; first += 2) body(first, std::integral_constant<int, 2>{});
  if (first < tokens) body(first, std::integral_constant<int, 1>{});
}

// An address is an integer because it may lie past the matrix.
template <size_t kBytes>
DYNQUANT_OP void prefetch(uintptr_t address) {
  DYNQUANT_UNROLL for (size_t offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
}

DYNQUANT_OP I lanes_below(int count) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I>(kIndices) < count;
}

// For kVectors rows from `row`, vectors whose lanes add up to the dot products. Rows past `end` repeat the
// last.
template <Dtype kDtype, int kCount>
DYNQUANT_OP void dot_lanes(const char* matrix, int64_t k, int64_t row, int64_t end, const float* x,
                           F (*out)[kLanes], int place, uintptr_t next) {
  constexpr size_t kSize = kDtype == Dtype::kFloat32 ? 4 : 2, kRead = kVectors * kLanes * kSize;
  int64_t starts[kVectors];
  DYNQUANT_UNROLL for (int r = 0; r < kVectors; ++r) starts[r] = lesser(row + r, end - 1) * k;
  uintptr_t ahead = next + row * k * kSize;
  F sums[kCount][kVectors] = {}, inputs[kCount];
  int64_t column = 0;
  for (; column + kLanes <= k; column += kLanes, ahead += kRead) {
    prefetch<kRead>(ahead);
    DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) inputs[t] = load<F>(x + t * k + column);
    DYNQUANT_UNROLL for (int r = 0; r < kVectors; ++r) {
      const F weights = load_floats(matrix + (starts[r] + column) * kSize, kDtype);
      DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) sums[t][r] = fma(weights, inputs[t], sums[t][r]);
    }
  }
  DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) {
    DYNQUANT_UNROLL for (int r = 0; r < kVectors; ++r) out[t][place + r] = sums[t][r];
  }
}

// Adds the columns after the last whole vector, for kLanes rows. Loads run on into the next row, and are
// masked.
template <Dtype kDtype>
DYNQUANT_OP void dot_last_lanes(const char* matrix, int64_t k, int64_t row, int64_t end, const float* x,
                                F* sums) {
  const int64_t column = k / kLanes * kLanes;
  const I inside = lanes_below(k - column);
  const F inputs = load_floats(x, column, k);
  for (int r = 0; r < kLanes; ++r) {
    sums[r] =
        fma(F(I(load_floats(matrix, (row + r) * k + column, end * k, kDtype)) & inside), inputs, sums[r]);
  }
}

template <Dtype kDtype, int kCount>
void dot_tile(const char* matrix, int64_t k, int64_t row, int64_t end, const float* x, const Results& out,
              uintptr_t next) {
  F sums[kCount][kLanes];
  for (int r = 0; r < kLanes; r += kVectors)
    dot_lanes<kDtype, kCount>(matrix, k, row + r, end, x, sums, r, next);
  for (int t = 0; t < kCount; ++t) {
    if (k % kLanes) dot_last_lanes<kDtype>(matrix, k, row, end, x + t * k, sums[t]);
    U parts[kLanes];
    load_transposed(reinterpret_cast<const char*>(sums[t]), sizeof(F), parts);
    float* const to = out.data + t * out.stride;
    F total = out.adds ? load_floats(to, row, end) : F{};
    DYNQUANT_UNROLL for (int i = 0; i < kLanes; i += 2) total += F(parts[i]) + F(parts[i + 1]);
    store_floats(to, row, end, total);
  }
}

// `mix_rows` for `kWidth` vectors from `column`. A single vector may overhang the row.
template <Dtype kDtype, int kCount, int kWidth>
void mix_columns(const char* matrix, int64_t k, int64_t count, int64_t column, const float* weights,
                 int64_t weights_stride, float* out, int64_t out_stride, uintptr_t next) {
  constexpr size_t kSize = kDtype == Dtype::kFloat32 ? 4 : 2;
  constexpr size_t kRead = kWidth * kLanes * kSize;
  F sums[kCount][kWidth] = {};
  for (int64_t row = 0, index = column; row < count; ++row, index += k) {
    prefetch<kRead>(next + column * count * kSize + row * kRead);
    F factors[kCount];
    DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) factors[t] = splat(weights[t * weights_stride + row]);
    DYNQUANT_UNROLL for (int v = 0; v < kWidth; ++v) {
      const F values = kWidth == 1 ? load_floats(matrix, index, count * k, kDtype)
                                   : load_floats(matrix + (index + v * kLanes) * kSize, kDtype);
      DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) sums[t][v] = fma(values, factors[t], sums[t][v]);
    }
  }
  DYNQUANT_UNROLL for (int t = 0; t < kCount; ++t) {
    if constexpr (kWidth == 1) {
      store_floats(out + t * out_stride, column, k, sums[t][0]);
    } else {
      DYNQUANT_UNROLL for (int v = 0; v < kWidth; ++v)
          store(out + t * out_stride + column + v * kLanes, sums[t][v]);
    }
  }
}

}  // namespace

void normalise(const step::Norm& norm, const float* x, int64_t size, float* out) {
  if (!norm.weight.data) return void(memmove(out, x, size * sizeof *x));
  F squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const F values = load_floats(x, i, size);
    squares = fma(values, values, squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) / size + norm.eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    const F weight = load_floats(norm.weight.data, i, size, norm.weight.dtype) + norm.offset;
    store_floats(out, i, size, load_floats(x, i, size) * inverse * weight);
  }
}

Exponentials exponentiate(float* values, int64_t count) {
  for (int64_t i = count; i % kLanes; ++i) values[i] = -kInfinity;
  // Finite, so that values which are all masked become zeros.
  F maxima = splat(-__FLT_MAX__), sums{};
  for (int64_t i = 0; i < count; i += kLanes) maxima = max(maxima, load<F>(values + i));
  float largest = maxima[0];
  DYNQUANT_UNROLL for (int lane = 1; lane < kLanes; ++lane) largest =
      maxima[lane] > largest ? maxima[lane] : largest;
  for (int64_t i = 0; i < count; i += kLanes) {
    const F powers = exp(load<F>(values + i) - largest);
    store(values + i, powers);
    sums += powers;
  }
  return {largest, sum_lanes(sums)};
}

void dot_rows(const step::Floats& matrix, int64_t k, int64_t begin, int64_t end, const float* x, int tokens,
              const Results& out, const void* next) {
  const char* const data = static_cast<const char*>(matrix.data);
  const uintptr_t ahead =
      next ? uintptr_t(next) : uintptr_t(data) + kVectors * k * size_of(matrix.dtype) + kAhead;
  with_dtype(matrix.dtype, [&](auto dtype) {
    for (int64_t row = begin; row < end; row += kLanes) {
      in_runs(tokens, [&](int first, auto count) {
        const Results results = {out.data + first * out.stride, out.stride, out.adds};
        dot_tile<decltype(dtype)::value, decltype(count)::value>(data, k, row, end, x + first * k, results,
                                                                 ahead);
      });
    }
  });
}

void mix_rows(const step::Floats& matrix, int64_t k, int64_t count, const float* weights,
              int64_t weights_stride, int tokens, float* out, int64_t out_stride, const void* next) {
  const char* const data = static_cast<const char*>(matrix.data);
  with_dtype(matrix.dtype, [&](auto dtype) {
    in_runs(tokens, [&](int first, auto run) {
      constexpr Dtype kDtype = decltype(dtype)::value;
      constexpr int kCount = decltype(run)::value;
      for (int64_t column = 0; column < k;) {
        const bool whole = column + kVectors * kLanes <= k;
        const auto mix = whole ? mix_columns<kDtype, kCount, kVectors> : mix_columns<kDtype, kCount, 1>;
        mix(data, k, count, column, weights + first * weights_stride, weights_stride,
            out + first * out_stride, out_stride, uintptr_t(next));
        column += (whole ? kVectors : 1) * kLanes;
      }
    });
  });
}

}  // namespace dynquant::DYNQUANT_ISA
