// Decoding weights in registers: to pairs of 16-bit floats for the tensor cores, or exactly to float32.
#pragma once

#include "instructions.cuh"

namespace dynquant {

// The fused kernels walk along K in steps of four blocks, one for each thread of a tensor core's group of four.
constexpr int kStep = 4 * kBlock;

template <typename T>
using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <typename T>
__device__ __forceinline__ Pair<T> make_pair(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return __floats2half2_rn(low, high);
  } else {
    return __floats2bfloat162_rn(low, high);
  }
}

__device__ __forceinline__ float from_bfloat16(uint32_t bits) { return __uint_as_float(bits << 16); }

template <int kBits>
struct alignas(kBits % 4 == 0 ? 16 : kBits % 2 == 0 ? 8 : 4) Block {
  uint32_t words[kBits];
};

// The stored scale and centre of a block, given its row's groups.
__device__ __forceinline__ uint32_t load_group(const Weight& w, const uint8_t* groups, uint32_t block) {
  const uint8_t* group = groups + uint64_t(block >> w.group_shift) * uint32_t(2 << w.wide);
  return w.wide ? *reinterpret_cast<const uint32_t*>(group) : *reinterpret_cast<const uint16_t*>(group);
}

__device__ __forceinline__ const uint8_t* row_groups(const Weight& w, int64_t row) {
  return w.groups + row * (w.groups_per_row << (1 + w.wide));
}

__device__ __forceinline__ const uint32_t* row_codes(const Weight& w, int64_t row) {
  return w.codes + row * (w.blocks * w.bits);
}

// A stored group's scale and centre. Bits above a compact group's 16 are ignored.
template <int kBits>
__device__ __forceinline__ float2 scale_and_centre(uint32_t group, bool wide) {
  if (wide) return __half22float2(bit_cast<half2>(group));
  // The signed byte goes into the mantissa of 2^23: a conversion instruction has an eighth of the throughput.
  constexpr float kUnit = float(1 << kBits) / 65536;
  const float biased = __uint_as_float(mask_xor(group, 0xff00, 0x4b008000));
  return {compact_scale(group & 0xff), fmaf(biased, kUnit, -(0x800000 + 0x8000) * kUnit)};
}

template <typename T>
constexpr int kMantissa = kIsHalf<T> ? 10 : 7;

constexpr uint32_t kBoth = 0x00010001, kBytes = 0x01010101;

// The power of two whose mantissa has the value 1 at bit `position`.
template <typename T>
__host__ __device__ constexpr uint32_t power(int position) {
  return uint32_t((kIsHalf<T> ? 15 : 127) + kMantissa<T> - position) << kMantissa<T>;
}

// The groups of two rows, so that a weight is (code - 2^(bits - 1)) * scale + offset.
template <typename T>
struct Grids {
  Pair<T> scales, offsets;
};

template <int kBits, typename T>
__device__ __forceinline__ Grids<T> make_grids(const uint32_t (&groups)[2], bool wide) {
  if (wide) {
    const float2 a = __half22float2(bit_cast<half2>(groups[0])), b = __half22float2(bit_cast<half2>(groups[1]));
    return {make_pair<T>(a.x, b.x), make_pair<T>(-a.x * a.y, -b.x * b.y)};
  }
  // Both compact fields are exact in 16 bits. The centre is its low seven bits minus its sign bit.
  const uint32_t scale_bytes = __byte_perm(groups[0], groups[1], 0x6420);
  const uint32_t centre_bytes = __byte_perm(groups[0], groups[1], 0x6521);
  const auto scales = bit_cast<Pair<T>>((scale_bytes << (kMantissa<T> - 5)) + power<T>(kMantissa<T> + 8) * kBoth);
  constexpr uint32_t kPowers = power<T>(8 - kBits) * kBoth;
  const auto low = bit_cast<Pair<T>>(mask_xor(centre_bytes, 0x7f * kBoth, kPowers));
  const auto sign = bit_cast<Pair<T>>((centre_bytes & 0x80 * kBoth) + kPowers);
  return {scales, __hmul2(__hsub2(sign, low), scales)};
}

// Bytes `u` and `2 + u` of a quad, which are neighbouring columns, as the exact values code - 2^(bits - 1).
//
// A code is dropped into the mantissa of a power of two, which is then subtracted. Choosing that power to suit
// the field's position saves most shifts. `quad` and `u` must be constants after unrolling.
template <int kBits, typename T>
__device__ __forceinline__ Pair<T> centred_codes(const Block<kBits>& block, int quad, int u) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  const uint32_t low = block.words[quad / (8 / kLow)];
  const int offset = kLow * (quad % (8 / kLow));
  uint32_t biased, bias;
  if constexpr (kBits > kMantissa<T>) {
    // The eighth bit does not fit, so it selects between subtracting 128 and 256.
    biased = mask_xor(low >> 8 * u, 0x7f * kBoth, power<T>(0) * kBoth);
    bias = mask_xor(low >> 8 * u, 0x80 * kBoth, (power<T>(0) | 0x80) * kBoth);
  } else if constexpr (kHigh == 0 && kBits < 8) {
    const int position = (8 * u + offset) % (kMantissa<T> / kBits * kBits);
    const uint32_t mask = ((1 << kBits) - 1) << position;
    biased = mask_xor(low >> (8 * u + offset - position), mask * kBoth, power<T>(position) * kBoth);
    bias = (power<T>(position) | 1 << (kBits - 1 + position)) * kBoth;
  } else {
    // Planes are joined four codes at a time. An even position keeps the power's low byte zero.
    const int position = min(offset, ((kIsHalf<T> ? 8 : 7) - kBits) & ~1);
    uint32_t codes = low >> (offset - position) & (((1 << kLow) - 1) << position) * kBytes;
    if constexpr (kHigh > 0) {
      const uint32_t high = block.words[kLow + quad / (8 / kHigh)];
      const int shift = position + kLow - kHigh * (quad % (8 / kHigh));
      const uint32_t mask = ((1 << kHigh) - 1) << (position + kLow);
      codes = mask_xor(shift >= 0 ? high << shift : high >> -shift, mask * kBytes, codes);
    }
    biased = __byte_perm(codes, power<T>(position), u ? 0x5351 : 0x5250);
    bias = (power<T>(position) | 1 << (kBits - 1 + position)) * kBoth;
  }
  return __hsub2(bit_cast<Pair<T>>(biased), bit_cast<Pair<T>>(bias));
}

// Two weights before their row and column scales, as one register of a tensor-core operand.
template <int kBits, typename T>
__device__ __forceinline__ uint32_t weight_pair(const Block<kBits> (&blocks)[2], const Grids<T>& grids, int row,
                                                int quad, int u) {
  const auto spread = [&](Pair<T> rows) { return row ? Pair<T>(rows.y, rows.y) : Pair<T>(rows.x, rows.x); };
  return bit_cast<uint32_t>(__hfma2(centred_codes<kBits, T>(blocks[row], quad, u), spread(grids.scales), spread(grids.offsets)));
}

// The stored bytes behind eight neighbouring columns of a row.
template <int kBits>
struct StoredPiece {
  Block<kBits> block;
  uint32_t group;
  uint32_t row_scale;

  __device__ __forceinline__ void load(const Weight& w, int64_t row, int column) {
    block = reinterpret_cast<const Block<kBits>*>(row_codes(w, row))[column / unsigned(kBlock)];
    group = load_group(w, row_groups(w, row), column / unsigned(kBlock));
    row_scale = w.row_scale[row];
  }

  // The weights before their column scale, rounded as `PackedWeight.decode` rounds them.
  __device__ __forceinline__ void decode(const Weight& w, int column, float (&values)[8]) const {
    const float2 grid = scale_and_centre<kBits>(group, w.wide);
    const float scale = grid.x * from_bfloat16(row_scale);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t quad =
          column & 16 ? unpack_quad<kBits>(block.words, 2 * t + 1) : unpack_quad<kBits>(block.words, 2 * t);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float biased = __uint_as_float(__byte_perm(quad, 0x4b000000, 0x7440 + 2 * e + (column >> 3 & 1)));
        values[2 * t + e] = (biased - float(0x800000 + (1 << (kBits - 1))) - grid.y) * scale;
      }
    }
  }
};

}  // namespace dynquant
