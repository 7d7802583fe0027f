// 64-bit NEON with the dot product extension. isa/portable.h says what each function does.
#pragma once

#include <arm_neon.h>

namespace dynquant::neon {

constexpr int kLanes = 4;
DYNQUANT_VECTOR_TYPES

DYNQUANT_OP F fma(F a, F b, F c) { return F(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
DYNQUANT_OP F min(F a, F b) { return F(vminq_f32(float32x4_t(a), float32x4_t(b))); }
DYNQUANT_OP F max(F a, F b) { return F(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }

DYNQUANT_OP F load_half(const void* from) { return F(vcvt_f32_f16(load<float16x4_t>(from))); }
DYNQUANT_OP void store_half(void* to, F v) { store(to, vcvt_f16_f32(float32x4_t(v))); }
DYNQUANT_OP U load_shorts(const void* from) { return U(vmovl_u16(load<uint16x4_t>(from))); }
DYNQUANT_OP void store_shorts(void* to, U v) { store(to, vmovn_u32(uint32x4_t(v))); }

template <int kCount>
DYNQUANT_OP U pick_words(const uint32_t* words, U index) {
  const auto bytes = uint8x16_t(index * 0x04040404 + 0x03020100);
  if constexpr (kCount == 1) {
    return U{} + words[0];
  } else if constexpr (kCount == 2) {
    return U(vqtbl1q_u8(vcombine_u8(load<uint8x8_t>(words), vdup_n_u8(0)), bytes));
  } else if constexpr (kCount == 4) {
    return U(vqtbl1q_u8(load<uint8x16_t>(words), bytes));
  } else {
    return U(vqtbl2q_u8(load<uint8x16x2_t>(words), bytes));
  }
}

DYNQUANT_OP void load_transposed(const char* from, size_t stride, U* out) {
  uint32x4_t a[4];
  DYNQUANT_UNROLL for (int i = 0; i < 4; ++i) a[i] = load<uint32x4_t>(from + i * stride);
  const uint32x4_t low02 = vzip1q_u32(a[0], a[2]), low13 = vzip1q_u32(a[1], a[3]);
  const uint32x4_t high02 = vzip2q_u32(a[0], a[2]), high13 = vzip2q_u32(a[1], a[3]);
  out[0] = U(vzip1q_u32(low02, low13));
  out[1] = U(vzip2q_u32(low02, low13));
  out[2] = U(vzip1q_u32(high02, high13));
  out[3] = U(vzip2q_u32(high02, high13));
}

DYNQUANT_OP U pick_bytes(const void* from, U index) {
  return U(vqtbl1q_u8(load<uint8x16_t>(from), uint8x16_t(index)));
}

DYNQUANT_OP I sum_bytes(U v) { return I(vdotq_u32(vdupq_n_u32(0), uint8x16_t(v), vdupq_n_u8(1))); }

DYNQUANT_OP Shorts min(Shorts a, Shorts b) { return Shorts(vminq_u16(uint16x8_t(a), uint16x8_t(b))); }

template <int kDoublings>
DYNQUANT_OP Shorts add_squared_error(Shorts sum, Shorts a, Shorts b) {
  int16x8_t error = vqsubq_s16(int16x8_t(a), int16x8_t(b));
  if constexpr (kDoublings > 0) error = vqshlq_n_s16(error, kDoublings);
  return sum + Shorts(vqrdmulhq_s16(error, error));
}

constexpr int kBatchVectors = 2, kTokensAtOnce = 2;
constexpr bool kSignedCodes = true;

template <int kBits, int kTokens, int kVectors>
DYNQUANT_OP void dot_block(const U (&quads)[kVectors][8], const RoundedBlock* x,
                           I (&out)[kTokens][kVectors]) {
  DYNQUANT_UNROLL for (int first = 0; first < 8; first += 4) {
    DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
      const auto bytes = load<int8x16_t>(x[t].quads + first);
      DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
        auto sum = int32x4_t(first ? out[t][v] : I{});
        sum = vdotq_laneq_s32(sum, int8x16_t(quads[v][first]), bytes, 0);
        sum = vdotq_laneq_s32(sum, int8x16_t(quads[v][first + 1]), bytes, 1);
        sum = vdotq_laneq_s32(sum, int8x16_t(quads[v][first + 2]), bytes, 2);
        out[t][v] = I(vdotq_laneq_s32(sum, int8x16_t(quads[v][first + 3]), bytes, 3));
      }
    }
  }
}

template <uint32_t kFactor>
DYNQUANT_OP Shorts sum_product_bytes(Shorts v) {
  // The only high product is signed and doubled, so the factor is split with a signed lower half.
  constexpr int16_t kLower = int16_t(kFactor), kUpper = int16_t((kFactor - kLower) >> 16);
  const int16x8_t value = int16x8_t(v), low = vmulq_n_s16(value, kLower);
  const int16x8_t high = vsraq_n_s16(vmulq_n_s16(value, kUpper), vqdmulhq_n_s16(value, kLower), 1);
  return Shorts(vpadalq_u8(vpaddlq_u8(uint8x16_t(low)), uint8x16_t(high)));
}

struct PairSums {
  int32x4_t low, high;
};
constexpr int kPairTokens = 4;

DYNQUANT_OP void add_pair_products(PairSums& sums, Shorts a, uint32_t pair) {
  const int16x8_t b = int16x8_t(vdupq_n_u32(pair));
  sums.low = vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(b));
  sums.high = vmlal_high_s16(sums.high, int16x8_t(a), b);
}

DYNQUANT_OP U total(PairSums sums) { return U(vpaddq_s32(sums.low, sums.high)); }

}  // namespace dynquant::neon
