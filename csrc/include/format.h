// The bytes of a packed weight (docs/format.md), described once for the CPU and the CUDA kernels.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DYNQUANT_INLINE __host__ __device__ __forceinline__
#else
// Internal linkage: this header is compiled once per instruction set, and the copies must not be merged.
#define DYNQUANT_INLINE static inline
#endif

namespace dynquant {

constexpr int kBlock = 32;

// Same order as DTYPES in dynquant_hf/kernels/guard.py.
enum class Dtype : int { kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2 };

// Filled by `describe` in dynquant_hf/kernels/guard.py, which has checked every size behind the pointers.
struct Weight {
  const uint32_t* codes;      // [experts * n, blocks * bits]
  const uint8_t* groups;      // [experts * n, groups_per_row] of 2 bytes, or of 4 if wide; null for a trellis
  const uint16_t* row_scale;  // [experts * n] bfloat16
  const uint16_t* col_scale;  // [experts * k] bfloat16, or null
  const int32_t* perm;        // [experts * k], or null
  int32_t experts;
  int32_t n;
  int32_t k;
  int32_t bits;
  int32_t blocks;
  int32_t groups_per_row;
  int32_t group_shift;  // a block's group is `block >> group_shift`
  int32_t wide;
};
static_assert(sizeof(Weight) == 72, "must match _WEIGHT in guard.py");

DYNQUANT_INLINE constexpr int low_plane(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
DYNQUANT_INLINE constexpr int high_plane(int bits) { return bits - low_plane(bits); }

// The column, within its block, of a quad's byte.
DYNQUANT_INLINE constexpr int column_of(int quad, int byte) {
  return 16 * (quad & 1) + 8 * (byte & 1) + 2 * (quad >> 1) + (byte >> 1);
}

template <int kWidth>
DYNQUANT_INLINE uint32_t plane_quad(const uint32_t* plane, int quad) {
  constexpr int kFields = 8 / kWidth;
  return (plane[quad / kFields] >> (kWidth * (quad % kFields))) & (0x01010101u * ((1u << kWidth) - 1));
}

// Four codes of a block, one in each byte.
template <int kBits>
DYNQUANT_INLINE uint32_t unpack_quad(const uint32_t* block, int quad) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  uint32_t codes = plane_quad<kLow>(block, quad);
  if constexpr (kHigh > 0) codes |= plane_quad<kHigh>(block + kLow, quad) << kLow;
  return codes;
}

// The inverse of `unpack_quad`, into a block that started as zeros.
template <int kBits>
DYNQUANT_INLINE void pack_quad(uint32_t* block, int quad, uint32_t codes) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  block[quad / (8 / kLow)] |= (codes & (0x01010101u * ((1u << kLow) - 1))) << (kLow * (quad % (8 / kLow)));
  if constexpr (kHigh > 0) {
    const uint32_t high = (codes >> kLow) & (0x01010101u * ((1u << kHigh) - 1));
    block[kLow + quad / (8 / kHigh)] |= high << (kHigh * (quad % (8 / kHigh)));
  }
}

DYNQUANT_INLINE float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A compact scale is a float32 cut to 3 exponent and 5 mantissa bits.
constexpr int kMinifloatShift = 18;
constexpr uint32_t kMinifloatBias = (127 - 8) << 5;

DYNQUANT_INLINE float compact_scale(uint32_t byte) {
  return float_from_bits((byte + kMinifloatBias) << kMinifloatShift);
}

DYNQUANT_INLINE float compact_centre(int8_t byte, int bits) { return byte * (float(1 << bits) / 256.0f); }

}  // namespace dynquant
