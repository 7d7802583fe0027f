// AVX2 with FMA and F16C. isa/portable.h says what each function does.
#pragma once

#include <immintrin.h>

namespace dynquant::avx2 {

constexpr int kLanes = 8;
DYNQUANT_VECTOR_TYPES

DYNQUANT_OP F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
DYNQUANT_OP F min(F a, F b) { return _mm256_min_ps(a, b); }
DYNQUANT_OP F max(F a, F b) { return _mm256_max_ps(a, b); }

DYNQUANT_OP F load_half(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
DYNQUANT_OP void store_half(void* to, F v) { store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
DYNQUANT_OP U load_shorts(const void* from) { return U(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
DYNQUANT_OP void store_shorts(void* to, U v) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1)));
}

template <int kCount>
DYNQUANT_OP U pick_words(const uint32_t* words, U index) {
  if constexpr (kCount == 1) {
    return U(_mm256_set1_epi32(words[0]));
  } else if constexpr (kCount == 2) {
    return U(_mm256_permutevar_ps(__m256(_mm256_set1_epi64x(load<int64_t>(words))), __m256i(index)));
  } else if constexpr (kCount == 4) {
    return U(_mm256_permutevar_ps(__m256(_mm256_broadcastsi128_si256(load<__m128i>(words))), __m256i(index)));
  } else {
    return U(_mm256_permutevar8x32_epi32(load<__m256i>(words), __m256i(index)));
  }
}

DYNQUANT_OP void load_transposed(const char* from, size_t stride, U* out) {
  // Joining two rows as they load does the work of one round of shuffles.
  DYNQUANT_UNROLL for (int half = 0; half < 2; ++half) {
    __m256i a[4];
    DYNQUANT_UNROLL for (int i = 0; i < 4; ++i) {
      const char* row = from + i * stride + 16 * half;
      a[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(row)),
                                     load<__m128i>(row + 4 * stride), 1);
    }
    const __m256i low01 = _mm256_unpacklo_epi32(a[0], a[1]), low23 = _mm256_unpacklo_epi32(a[2], a[3]);
    const __m256i high01 = _mm256_unpackhi_epi32(a[0], a[1]), high23 = _mm256_unpackhi_epi32(a[2], a[3]);
    out[4 * half] = U(_mm256_unpacklo_epi64(low01, low23));
    out[4 * half + 1] = U(_mm256_unpackhi_epi64(low01, low23));
    out[4 * half + 2] = U(_mm256_unpacklo_epi64(high01, high23));
    out[4 * half + 3] = U(_mm256_unpackhi_epi64(high01, high23));
  }
}

DYNQUANT_OP U pick_bytes(const void* from, U index) {
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(index)));
}

DYNQUANT_OP I sum_bytes(U v) {
  return I(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(v), _mm256_set1_epi8(1)), _mm256_set1_epi16(1)));
}

DYNQUANT_OP Shorts min(Shorts a, Shorts b) { return Shorts(_mm256_min_epu16(__m256i(a), __m256i(b))); }

template <int kDoublings>
DYNQUANT_OP Shorts add_squared_error(Shorts sum, Shorts a, Shorts b) {
  __m256i error = _mm256_subs_epi16(__m256i(a), __m256i(b));
  for (int i = 0; i < kDoublings; ++i) error = _mm256_adds_epi16(error, error);
  return sum + Shorts(_mm256_mulhrs_epi16(error, error));
}

constexpr int kBatchVectors = 1, kTokensAtOnce = 2;
constexpr bool kSignedCodes = false;

DYNQUANT_OP void add_products(__m256i& sum, U codes, __m256i bytes) {
  sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(__m256i(codes), bytes));
  // GCC would otherwise make all the products before the first sum, and run out of registers.
  asm("" : "+x"(sum));
}

template <int kBits, int kTokens, int kVectors>
DYNQUANT_OP void dot_block(const U (&quads)[kVectors][8], const RoundedBlock* x,
                           I (&out)[kTokens][kVectors]) {
  // Sums are 16 bits wide. Two 8-bit products would not fit, so those codes go in as two nibbles.
  constexpr int kQuads = kBits == 5 ? 4 : kBits == 6 ? 2 : 8;
  DYNQUANT_UNROLL for (int first = 0; first < 8; first += kQuads) {
    __m256i low[kTokens][kVectors] = {}, high[kTokens][kVectors] = {};
    DYNQUANT_UNROLL for (int quad = first; quad < first + kQuads; ++quad) {
      DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
        const __m256i bytes = _mm256_set1_epi32(x[t].quads[quad]);
        DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
          add_products(low[t][v], kBits == 8 ? quads[v][quad] & 0x0f0f0f0f : quads[v][quad], bytes);
          if constexpr (kBits == 8) add_products(high[t][v], quads[v][quad] >> 4 & 0x0f0f0f0f, bytes);
        }
      }
    }
    DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
      DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
        out[t][v] = (first ? out[t][v] : I{}) + I(_mm256_madd_epi16(low[t][v], _mm256_set1_epi16(1)));
        if constexpr (kBits == 8) out[t][v] += I(_mm256_madd_epi16(high[t][v], _mm256_set1_epi16(16)));
      }
    }
  }
}

template <uint32_t kFactor>
DYNQUANT_OP Shorts sum_product_bytes(Shorts v) {
  const __m256i ones = _mm256_set1_epi8(1);
  __m256i upper = _mm256_set1_epi16(int16_t(kFactor >> 16)), lower = _mm256_set1_epi16(int16_t(kFactor));
  // GCC would otherwise turn a multiplication into a longer run of shifts and sums.
  asm("" : "+x"(upper), "+x"(lower));
  const Shorts low = v * Shorts(lower),
               high = v * Shorts(upper) + Shorts(_mm256_mulhi_epu16(__m256i(v), lower));
  return Shorts(_mm256_maddubs_epi16(__m256i(low), ones)) + Shorts(_mm256_maddubs_epi16(__m256i(high), ones));
}

using PairSums = U;
constexpr int kPairTokens = 4;

DYNQUANT_OP void add_pair_products(PairSums& sums, Shorts a, uint32_t pair) {
  sums += U(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi32(pair)));
  asm("" : "+x"(sums));  // as in `add_products`
}

DYNQUANT_OP U total(PairSums sums) { return sums; }

}  // namespace dynquant::avx2
