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

}  // namespace dynquant::avx2
