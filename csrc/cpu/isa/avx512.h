// AVX-512 with VNNI. isa/portable.h says what each function does.
#pragma once

#include <immintrin.h>

namespace dynquant::avx512 {

constexpr int kLanes = 16;
DYNQUANT_VECTOR_TYPES

DYNQUANT_OP F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
DYNQUANT_OP F min(F a, F b) { return _mm512_min_ps(a, b); }
DYNQUANT_OP F max(F a, F b) { return _mm512_max_ps(a, b); }

DYNQUANT_OP F load_half(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
DYNQUANT_OP void store_half(void* to, F v) { store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
DYNQUANT_OP U load_shorts(const void* from) { return U(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
DYNQUANT_OP void store_shorts(void* to, U v) { store(to, _mm512_cvtepi32_epi16(__m512i(v))); }

template <int kCount>
DYNQUANT_OP U pick_words(const uint32_t* words, U index) {
  if constexpr (kCount == 1) {
    return U(_mm512_set1_epi32(words[0]));
  } else if constexpr (kCount == 2) {
    return U(_mm512_permutevar_ps(__m512(_mm512_set1_epi64(load<int64_t>(words))), __m512i(index)));
  } else if constexpr (kCount == 4) {
    return U(_mm512_permutevar_ps(_mm512_broadcast_f32x4(load<__m128>(words)), __m512i(index)));
  } else {
    return U(_mm512_permutexvar_epi32(__m512i(index), _mm512_castsi256_si512(load<__m256i>(words))));
  }
}

DYNQUANT_OP void load_transposed(const char* from, size_t stride, U* out) {
  __m512i quarters[16];
  DYNQUANT_UNROLL for (int i = 0; i < 16; i += 4) {
    __m512i a[4];
    DYNQUANT_UNROLL for (int j = 0; j < 4; ++j) {
      a[j] = load<__m512i>(from + (i + j) * stride);
      // Load each line once: rows that are a power of two apart evict one another from the cache.
      asm("" : "+v"(a[j]));
    }
    const __m512i low01 = _mm512_unpacklo_epi32(a[0], a[1]), low23 = _mm512_unpacklo_epi32(a[2], a[3]);
    const __m512i high01 = _mm512_unpackhi_epi32(a[0], a[1]), high23 = _mm512_unpackhi_epi32(a[2], a[3]);
    quarters[i] = _mm512_unpacklo_epi64(low01, low23);
    quarters[i + 1] = _mm512_unpackhi_epi64(low01, low23);
    quarters[i + 2] = _mm512_unpacklo_epi64(high01, high23);
    quarters[i + 3] = _mm512_unpackhi_epi64(high01, high23);
  }
  DYNQUANT_UNROLL for (int i = 0; i < 4; ++i) {
    const __m512i even0 = _mm512_shuffle_i32x4(quarters[i], quarters[i + 4], 0x88);
    const __m512i odd0 = _mm512_shuffle_i32x4(quarters[i], quarters[i + 4], 0xdd);
    const __m512i even1 = _mm512_shuffle_i32x4(quarters[i + 8], quarters[i + 12], 0x88);
    const __m512i odd1 = _mm512_shuffle_i32x4(quarters[i + 8], quarters[i + 12], 0xdd);
    out[i] = U(_mm512_shuffle_i32x4(even0, even1, 0x88));
    out[i + 4] = U(_mm512_shuffle_i32x4(odd0, odd1, 0x88));
    out[i + 8] = U(_mm512_shuffle_i32x4(even0, even1, 0xdd));
    out[i + 12] = U(_mm512_shuffle_i32x4(odd0, odd1, 0xdd));
  }
}

DYNQUANT_OP U pick_bytes(const void* from, U index) {
  return U(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(from)), __m512i(index)));
}

DYNQUANT_OP I sum_bytes(U v) { return I(_mm512_dpbusd_epi32(__m512i{}, __m512i(v), _mm512_set1_epi8(1))); }

DYNQUANT_OP Shorts min(Shorts a, Shorts b) { return Shorts(_mm512_min_epu16(__m512i(a), __m512i(b))); }

template <int kDoublings>
DYNQUANT_OP Shorts add_squared_error(Shorts sum, Shorts a, Shorts b) {
  __m512i error = _mm512_subs_epi16(__m512i(a), __m512i(b));
  for (int i = 0; i < kDoublings; ++i) error = _mm512_adds_epi16(error, error);
  return sum + Shorts(_mm512_mulhrs_epi16(error, error));
}

constexpr int kBatchVectors = 2, kTokensAtOnce = 4;
constexpr bool kSignedCodes = false;

template <int kBits, int kTokens, int kVectors>
DYNQUANT_OP void dot_block(const U (&quads)[kVectors][8], const RoundedBlock* x,
                           I (&out)[kTokens][kVectors]) {
  DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) {
    DYNQUANT_UNROLL for (int t = 0; t < kTokens; ++t) {
      const __m512i bytes = _mm512_set1_epi32(x[t].quads[quad]);
      DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
        out[t][v] = I(_mm512_dpbusd_epi32(__m512i(quad ? out[t][v] : I{}), __m512i(quads[v][quad]), bytes));
      }
    }
  }
}

template <uint32_t kFactor>
DYNQUANT_OP Shorts sum_product_bytes(Shorts v) {
  const __m512i ones = _mm512_set1_epi8(1);
  __m512i upper = _mm512_set1_epi16(int16_t(kFactor >> 16)), lower = _mm512_set1_epi16(int16_t(kFactor));
  // GCC would otherwise turn a multiplication into a longer run of shifts and sums.
  asm("" : "+v"(upper), "+v"(lower));
  const Shorts low = v * Shorts(lower),
               high = v * Shorts(upper) + Shorts(_mm512_mulhi_epu16(__m512i(v), lower));
  return Shorts(_mm512_maddubs_epi16(__m512i(low), ones)) + Shorts(_mm512_maddubs_epi16(__m512i(high), ones));
}

using PairSums = U;
constexpr int kPairTokens = 8;

DYNQUANT_OP void add_pair_products(PairSums& sums, Shorts a, uint32_t pair) {
  sums = U(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), _mm512_set1_epi32(pair)));
}

DYNQUANT_OP U total(PairSums sums) { return sums; }

}  // namespace dynquant::avx512
