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
  // Joining two rows as they load does the work of one round of shuffles.
  DYNQUANT_UNROLL for (int half = 0; half < 2; ++half) {
    __m512i a[8], b[8];
    DYNQUANT_UNROLL for (int i = 0; i < 8; ++i) {
      const char* row = from + (i + (i & 4)) * stride + 32 * half;
      a[i] =
          _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(row)), load<__m256i>(row + 4 * stride), 1);
    }
    DYNQUANT_UNROLL for (int i = 0; i < 8; i += 4) {
      const __m512i low01 = _mm512_unpacklo_epi32(a[i], a[i + 1]),
                    low23 = _mm512_unpacklo_epi32(a[i + 2], a[i + 3]);
      const __m512i high01 = _mm512_unpackhi_epi32(a[i], a[i + 1]),
                    high23 = _mm512_unpackhi_epi32(a[i + 2], a[i + 3]);
      b[i] = _mm512_unpacklo_epi64(low01, low23);
      b[i + 1] = _mm512_unpackhi_epi64(low01, low23);
      b[i + 2] = _mm512_unpacklo_epi64(high01, high23);
      b[i + 3] = _mm512_unpackhi_epi64(high01, high23);
    }
    DYNQUANT_UNROLL for (int i = 0; i < 4; ++i) {
      out[8 * half + i] = U(_mm512_shuffle_i32x4(b[i], b[i + 4], 0x88));
      out[8 * half + i + 4] = U(_mm512_shuffle_i32x4(b[i], b[i + 4], 0xdd));
    }
  }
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

}  // namespace dynquant::avx512
