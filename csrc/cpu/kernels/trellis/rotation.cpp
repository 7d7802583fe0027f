// Fast Hadamard transforms, with one column in each lane.
#include "rotation.h"

#include <utility>

#include "trellis.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// The butterflies between lanes that are `kDistance` or more apart.
template <int kDistance, int... kLane>
DYNQUANT_OP F mix_lanes(F v, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == kLanes) {
    return v;
  } else {
#ifdef __clang__
    const F partner = __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
    const F partner = __builtin_shuffle(v, I{(kLane ^ kDistance)...});
#endif
    return mix_lanes<2 * kDistance>(fma(v, F{(kLane & kDistance ? -1.0f : 1.0f)...}, partner), lanes);
  }
}

// The butterflies among each `kCount` vectors that are `stride` floats apart. The first pass, whose vectors
// are adjacent, also mixes their lanes and normalises.
template <int kCount, bool kFirst>
void mix_vectors(float* x, int size, int stride, float norm) {
  for (int first = 0; first < size; first += kCount * stride) {
    for (int column = first; column < first + stride; column += kLanes) {
      F v[kCount];
      DYNQUANT_UNROLL for (int i = 0; i < kCount; ++i) {
        v[i] = load<F>(x + column + i * stride);
        if constexpr (kFirst) v[i] = mix_lanes<1>(v[i] * norm, std::make_integer_sequence<int, kLanes>{});
      }
      DYNQUANT_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
        DYNQUANT_UNROLL for (int i = 0; i < kCount; ++i) {
          if (i & distance) continue;
          const F a = v[i], b = v[i + distance];
          v[i] = a + b, v[i + distance] = a - b;
        }
      }
      DYNQUANT_UNROLL for (int i = 0; i < kCount; ++i) store(x + column + i * stride, v[i]);
    }
  }
}

// Transforms each run of `span` among `size` floats.
void hadamard(float* x, int size, int span) {
  const float norm = 1 / __builtin_sqrtf(span);
  if (span < 4 * kLanes) {
    for (int i = 0; i < size; ++i) x[i] *= norm;
    for (int distance = 1; distance < span; distance *= 2) {
      for (int i = 0; i < size; ++i) {
        if (i & distance) continue;
        const float a = x[i], b = x[i + distance];
        x[i] = a + b, x[i + distance] = a - b;
      }
    }
    return;
  }
  int stride = 4 * kLanes;
  mix_vectors<4, true>(x, size, kLanes, norm);
  if (8 * stride <= span) mix_vectors<8, false>(x, size, stride, 1), stride *= 8;
  if (4 * stride <= span) mix_vectors<4, false>(x, size, stride, 1), stride *= 4;
  if (2 * stride <= span) mix_vectors<2, false>(x, size, stride, 1);
}

struct Signs {
  float values[trellis::kSpan] = {};

  constexpr Signs() {
    for (int i = 0; i < trellis::kSpan; ++i) values[i] = trellis::is_negated(i) ? -1 : 1;
  }
};

void negate_some(float* x, int span) {
  static constexpr Signs kSigns;
  for (int i = 0; i < span; ++i) x[i] *= kSigns.values[i];
}

}  // namespace

void rotate(float* x, int k) {
  const int span = trellis::span(k);
  hadamard(x, k - k % span, span);
  if (k % span == 0) return;
  negate_some(x + k - span, span);
  hadamard(x + k - span, span, span);
}

void unrotate(float* x, int k) {
  const int span = trellis::span(k);
  if (k % span) {
    hadamard(x + k - span, span, span);
    negate_some(x + k - span, span);
  }
  hadamard(x, k - k % span, span);
}

}  // namespace dynquant::DYNQUANT_ISA
