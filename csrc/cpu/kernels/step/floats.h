// Arithmetic on floats that the operations of a decode step have in common.
#pragma once

#include "kernels/vector.h"

namespace dynquant::DYNQUANT_ISA {

constexpr float kInfinity = __builtin_huge_valf();

DYNQUANT_OP F load_floats(const float* array, int64_t index, int64_t size) {
  return load_floats(array, index, size, Dtype::kFloat32);
}

DYNQUANT_OP void store_floats(float* array, int64_t index, int64_t size, F v) {
  store_floats(array, index, size, v, Dtype::kFloat32);
}

DYNQUANT_OP float sum_lanes(F v) {
  float sum = 0;
  DYNQUANT_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

// Within a few units of the last place. It is 0 below -87, stops growing at 88, and keeps NaN.
DYNQUANT_OP F exp(F x) {
  x = x > 88.0f ? splat(88) : x;
  const F shifted = fma(x, splat(1.44269504f), splat(kRounder)), octaves = shifted - kRounder;
  // The logarithm of 2 is in two parts, so that the first product is exact.
  const F rest = fma(octaves, splat(2.12194440e-4f), fma(octaves, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  F series = splat(1.0f / 5040);
  DYNQUANT_UNROLL for (const float term : kTaylor) series = fma(series, rest, splat(term));
  return x < -87.0f ? F{} : series * F((U(shifted) + 127) << 23);
}

// A copy if there is no norm. `out` may be `x`.
void normalise(const step::Norm& norm, const float* x, int64_t size, float* out);

// Replaces each value by `exp(value - largest)`, and the rest of the last vector by zeros.
struct Exponentials {
  float largest, sum;
};
Exponentials exponentiate(float* values, int64_t count);

// Some tokens' vectors, `stride` floats apart.
struct Results {
  float* data;
  int64_t stride;
  bool adds;  // to what is there
};

// Element r of a token's result is the dot product of row r of `matrix` with its row of x, both of `k`
// columns. This is done for r from `begin` to `end`, and no later row is read. Meanwhile it prefetches a
// little ahead or, if given, the same rows of the matrix at `next`.
void dot_rows(const step::Floats& matrix, int64_t k, int64_t begin, int64_t end, const float* x, int tokens,
              const Results& out, const void* next = nullptr);

// A token's result is the sum of the matrix's `count` rows of `k` columns, each times its weight. Meanwhile
// it prefetches as many bytes from `next`.
void mix_rows(const step::Floats& matrix, int64_t k, int64_t count, const float* weights,
              int64_t weights_stride, int tokens, float* out, int64_t out_stride, const void* next);

}  // namespace dynquant::DYNQUANT_ISA
