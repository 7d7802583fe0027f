// The vector layer for any processor, in the compiler's generic vectors. It also specifies the others.
#pragma once

namespace dynquant::portable {

constexpr int kLanes = 4;
DYNQUANT_VECTOR_TYPES

// Fused where the processor can.
DYNQUANT_OP F fma(F a, F b, F c) { return a * b + c; }
// Either operand may come back when one is NaN.
DYNQUANT_OP F min(F a, F b) { return a < b ? a : b; }
DYNQUANT_OP F max(F a, F b) { return a > b ? a : b; }

// A 16-bit value for each lane. Those stored are below 2^16.
DYNQUANT_OP U load_shorts(const void* from) {
  using Half = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Half>(from), U);
}
DYNQUANT_OP void store_shorts(void* to, U v) {
  using Half = uint16_t __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(v, Half));
}

DYNQUANT_OP F load_half(const void* from) {
  const U half = load_shorts(from), size = half & 0x7fff;
  const U normal = (size << 13) + ((127 - 15) << 23);
  const U subnormal = U(__builtin_convertvector(I(size), F) * 0x1p-24f);
  const U bits = I(size) < 0x400 ? subnormal : I(size) < 0x7c00 ? normal : normal | 0x7f800000;
  return F(bits | (half ^ size) << 16);
}

// Rounds to nearest, ties to even.
DYNQUANT_OP void store_half(void* to, F v) {
  const U size = U(v) & 0x7fffffff;
  const U normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U subnormal = U(F(size) + 0.5f) & 0x7ff;
  const U special = I(size) > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  const U bits = F(size) < 0x1p-14f ? subnormal : F(size) < 0x1p16f ? normal : special;
  store_shorts(to, bits | (U(v) ^ size) >> 16);
}

// `words[index]` in each lane. Reads `kCount` words: 1, 2, 4 or 8.
template <int kCount>
DYNQUANT_OP U pick_words(const uint32_t* words, U index) {
  return U{words[index[0]], words[index[1]], words[index[2]], words[index[3]]};
}

// A square of kLanes rows, `stride` bytes apart: lane r of `out[j]` is word j of row r.
DYNQUANT_OP void load_transposed(const char* from, size_t stride, U* out) {
  U rows[kLanes];
  DYNQUANT_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = load<U>(from + i * stride);
  DYNQUANT_UNROLL for (int j = 0; j < kLanes; ++j) out[j] = U{rows[0][j], rows[1][j], rows[2][j], rows[3][j]};
}

// Byte i is byte `index[i]` of the 16 at `from`.
DYNQUANT_OP U pick_bytes(const void* from, U index) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
#ifdef __clang__
  return U(__builtin_shufflevector(load<Bytes>(from), Bytes(index)));
#else
  return U(__builtin_shuffle(load<Bytes>(from), Bytes(index)));
#endif
}

// The sum of each lane's four unsigned bytes.
DYNQUANT_OP I sum_bytes(U v) {
  const U pairs = (v & 0x00ff00ff) + (v >> 8 & 0x00ff00ff);
  return I((pairs & 0xffff) + (pairs >> 16));
}

// For this file only. Left as a loop, it becomes one instruction where there is one.
DYNQUANT_OP Shorts high_products(Shorts a, Shorts b) {
  uint16_t these[2 * kLanes], those[2 * kLanes];
  store(these, a), store(those, b);
  _Pragma("GCC unroll 1") for (int i = 0; i < 2 * kLanes; ++i) these[i] = uint32_t(these[i]) * those[i] >> 16;
  return load<Shorts>(these);
}

DYNQUANT_OP Shorts min(Shorts a, Shorts b) { return a < b ? a : b; }

// `sum + ((a - b) << kDoublings)^2 / 2^15`, rounded to nearest, for signed `a` and `b`. The error saturates,
// and its square is then between 32700 and 32768.
template <int kDoublings>
DYNQUANT_OP Shorts add_squared_error(Shorts sum, Shorts a, Shorts b) {
  using S = int16_t __attribute__((vector_size(4 * kLanes)));
  const Shorts size = Shorts(S(a) > S(b) ? S(a) : S(b)) - Shorts(S(a) > S(b) ? S(b) : S(a));
  const Shorts twice = min(size, Shorts{} + uint16_t(32767 >> kDoublings)) << (kDoublings + 1);
  return sum + ((high_products(twice, twice) + 1) >> 1);
}

// The most vectors of rows and the most tokens that one `dot_block` takes.
constexpr int kBatchVectors = 1, kTokensAtOnce = 1;
// Whether `dot_block` reads codes as signed bytes.
constexpr bool kSignedCodes = false;

// For each token and row (a lane), the dot product of a block's 32 codes of `kBits` with 32 bytes within
// ±127.
template <int kBits>
DYNQUANT_OP void dot_block(const U (&quads)[1][8], const RoundedBlock* x, I (&out)[1][1]) {
  using S = int16_t __attribute__((vector_size(4 * kLanes)));
  constexpr int kProducts = kBits <= 4 ? 16 : 256 >> kBits;  // how many fit a 16-bit sum
  I total{};
  S sum{};
  DYNQUANT_UNROLL for (int i = 0; i < 16; ++i) {
    const U bytes = U{} + x->quads[i / 2];
    sum += S(quads[0][i / 2] >> 8 * (i % 2) & 0x00ff00ff) * (S(i % 2 ? bytes : bytes << 8) >> 8);
    if ((i + 1) % kProducts == 0) {
      total += (I(U(sum) << 16) >> 16) + (I(sum) >> 16);
      sum = S{};
    }
  }
  out[0][0] = total;
}

// The sum of the low four bytes of each value's product with `kFactor`. Values are below 2^15.
template <uint32_t kFactor>
DYNQUANT_OP Shorts sum_product_bytes(Shorts v) {
  const Shorts lower = Shorts{} + uint16_t(kFactor), low = v * lower;
  const Shorts high = v * uint16_t(kFactor >> 16) + high_products(v, lower);
  return (low & 255) + (low >> 8) + (high & 255) + (high >> 8);
}

// A sum for each lane, modulo 2^32, in whatever form is quickest to add to.
struct PairSums {
  uint32_t halves[2 * kLanes];
};
// The most tokens whose `PairSums`, two for each, stay in registers.
constexpr int kPairTokens = 2;

// Adds the products of each lane's two signed halves with those of `pair`.
DYNQUANT_OP void add_pair_products(PairSums& sums, Shorts a, uint32_t pair) {
  int16_t these[2 * kLanes], those[2 * kLanes];
  store(these, a), store(those, U{} + pair);
  _Pragma("GCC unroll 1") for (int i = 0; i < 2 * kLanes; ++i) sums.halves[i] += these[i] * those[i];
}

DYNQUANT_OP U total(const PairSums& sums) {
  const uint32_t* const h = sums.halves;
  return U{h[0] + h[1], h[2] + h[3], h[4] + h[5], h[6] + h[7]};
}

}  // namespace dynquant::portable
