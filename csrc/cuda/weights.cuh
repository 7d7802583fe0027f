// Decoding weights in registers: to pairs of 16-bit floats for the tensor cores, or exactly to float32.
#pragma once

#include "instructions.cuh"

namespace dynquant {

// The fused kernels walk along K in steps of four blocks, one for each thread of a tensor core's group of
// four.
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
struct alignas(kBits % 4 == 0   ? 16
               : kBits % 2 == 0 ? 8
                                : 4) Block {
  uint32_t words[kBits];
};

// Where a block's group is, given its row's groups.
__device__ __forceinline__ const uint8_t* group_of(const Weight& w, const uint8_t* groups, int block) {
  return advance(groups, block >> w.group_shift, 2 << w.wide);
}

__device__ __forceinline__ uint32_t load_group(const Weight& w, const uint8_t* group) {
  return w.wide ? *reinterpret_cast<const uint32_t*>(group) : *reinterpret_cast<const uint16_t*>(group);
}

__device__ __forceinline__ const uint8_t* row_groups(const Weight& w, uint32_t row) {
  return w.groups + uint64_t(row) * uint32_t(w.groups_per_row << (1 + w.wide));
}

__device__ __forceinline__ const uint32_t* row_codes(const Weight& w, uint32_t row) {
  const uint64_t bytes = uint64_t(row) * uint32_t(4 * w.blocks * w.bits);
  return reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(w.codes) + bytes);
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

// A zero byte, then the high bytes of powers 0, 2 and 4. Not a literal, so that it stays in one register.
template <typename T>
static __constant__ uint32_t powers = power<T>(0) | power<T>(2) << 8 | power<T>(4) << 16;

template <typename T>
__device__ __forceinline__ Pair<T> both(uint32_t bits) {
  return bit_cast<Pair<T>>(bits * kBoth);
}

// The groups of two rows. A weight is (code - zero) * scale + offset, where the zero is the integer nearest
// to the group's zero point. That difference is exact and the offset is never larger than the weight, so
// small weights are as accurate as large ones, and a weight of zero is exactly zero.
template <typename T>
struct Grids {
  Pair<T> scales, offsets;
  Pair<T> zeros;  // plus power(0), or minus 128 where a code does not fit in the mantissa
};

template <int kBits, typename T>
__device__ __forceinline__ Grids<T> make_grids(const uint32_t (&groups)[2], bool wide) {
  constexpr int kHalf = 1 << (kBits - 1);
  const Pair<T> middle = both<T>(kBits <= kMantissa<T> ? power<T>(0) + kHalf : 0);
  if (wide) {
    const half2 scales = bit_cast<half2>(__byte_perm(groups[0], groups[1], 0x5410));
    const half2 centres = bit_cast<half2>(__byte_perm(groups[0], groups[1], 0x7632));
    const half2 limit = __float2half2_rn(kHalf), rounder = __float2half2_rn(1536);
    const half2 whole = __hsub2(__hadd2(__hmin2(__hmax2(centres, __hneg2(limit)), limit), rounder), rounder);
    const float2 s = __half22float2(scales), c = __half22float2(centres), z = __half22float2(whole);
    return {make_pair<T>(s.x, s.y), make_pair<T>((z.x - c.x) * s.x, (z.y - c.y) * s.y),
            __hadd2(make_pair<T>(z.x, z.y), middle)};
  }
  // Both compact fields are exact in 16 bits. The centre is its low seven bits minus its sign bit.
  const uint32_t scale_bytes = __byte_perm(groups[0], groups[1], 0x6420);
  const uint32_t centre_bytes = __byte_perm(groups[0], groups[1], 0x6521);
  const auto scales =
      bit_cast<Pair<T>>((scale_bytes << (kMantissa<T> - 5)) + power<T>(kMantissa<T> + 8) * kBoth);
  constexpr uint32_t kPowers = power<T>(8 - kBits) * kBoth;
  const auto low = bit_cast<Pair<T>>(mask_xor(centre_bytes, 0x7f * kBoth, kPowers));
  const auto sign = bit_cast<Pair<T>>((centre_bytes & 0x80 * kBoth) + kPowers);
  const Pair<T> centres = __hsub2(low, sign),
                zeros = __hadd2(centres, middle);  // this sum rounds to an integer
  return {scales, __hmul2(__hsub2(__hsub2(zeros, middle), centres), scales), zeros};
}

// Bytes `u` and `2 + u` of a quad are neighbouring columns. Their codes are dropped into the mantissas of a
// power of two, at this bit. Leaving a field where it is saves most shifts; keeping the power within 64 times
// the codes' range keeps float32 sums of such values accurate.
template <int kBits, typename T>
__device__ __forceinline__ int code_position(int quad, int u) {
  constexpr int kLow = low_plane(kBits), kLowest = kIsHalf<T> && kBits < 4 ? 2 : 0;
  const int offset = kLow * (quad % (8 / kLow));
  if constexpr (kBits == 2 || kBits == 4) {
    return kLowest + (8 * u + offset) % ((kMantissa<T> - kLowest) / kBits * kBits);
  } else {
    // Planes are joined within a byte. An even position keeps the power's low byte zero.
    return max(kLowest, min(offset, ((kIsHalf<T> ? 8 : 7) - kBits) & ~1));
  }
}

// What `biased_codes` gives for the code 2^(bits - 1).
template <int kBits, typename T>
__device__ __forceinline__ float code_bias(int quad, int u) {
  return kBits > kMantissa<T> ? 0
                              : (1 << kMantissa<T> >> code_position<kBits, T>(quad, u)) + (1 << (kBits - 1));
}

__device__ __forceinline__ uint32_t shift_left(uint32_t value, int bits) {
  return bits >= 0 ? value << bits : value >> -bits;
}

// Two codes plus a constant, exactly. `quad` and `u` must be constants after unrolling.
template <int kBits, typename T>
__device__ __forceinline__ uint32_t biased_codes(const Block<kBits>& block, int quad, int u) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  const uint32_t low = block.words[quad / (8 / kLow)];
  const int offset = kLow * (quad % (8 / kLow)), position = code_position<kBits, T>(quad, u);
  const uint32_t mask = ((1 << kLow) - 1) << position;
  if constexpr (kBits > kMantissa<T>) {
    // The eighth bit does not fit, so it selects between subtracting 128 and 256.
    const uint32_t seven = mask_xor(low >> 8 * u, 0x7f * kBoth, power<T>(0) * kBoth);
    const uint32_t eighth = mask_xor(low >> 8 * u, 0x80 * kBoth, (power<T>(0) | 0x80) * kBoth);
    return bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(seven), bit_cast<Pair<T>>(eighth)));
  } else if constexpr (kBits == 2 || kBits == 4) {
    return mask_xor(shift_left(low, position - 8 * u - offset), mask * kBoth, power<T>(position) * kBoth);
  } else {
    uint32_t codes = shift_left(low, position - offset) & mask * kBytes;
    if constexpr (kHigh > 0) {
      const uint32_t high = block.words[kLow + quad / (8 / kHigh)];
      const int shift = position + kLow - kHigh * (quad % (8 / kHigh));
      codes = mask_xor(shift_left(high, shift), (((1 << kHigh) - 1) << (position + kLow)) * kBytes, codes);
    }
    return __byte_perm(codes, powers<T>, 0x5250 + 0x0101 * u + 0x1010 * (position / 2));
  }
}

// Two weights before their row and column scales, as one register of a tensor-core operand.
template <int kBits, typename T>
__device__ __forceinline__ uint32_t weight_pair(const Block<kBits> (&blocks)[2], const Grids<T>& grids,
                                                int row, int quad, int u) {
  // The value power(0) - power(position), whose bits are those of power(0) less one mantissa bit.
  const int position = code_position<kBits, T>(quad, u);
  const Pair<T> lowering = both<T>(power<T>(0) - (2 << kMantissa<T> >> position));
  const Pair<T> zeros = position ? __hsub2(grids.zeros, lowering) : grids.zeros;
  const auto own = [&](Pair<T> rows) { return row ? Pair<T>(rows.y, rows.y) : Pair<T>(rows.x, rows.x); };
  const Pair<T> steps = __hsub2(bit_cast<Pair<T>>(biased_codes<kBits, T>(blocks[row], quad, u)), own(zeros));
  return bit_cast<uint32_t>(__hfma2(steps, own(grids.scales), own(grids.offsets)));
}

// The stored bytes behind eight neighbouring columns of a row.
template <int kBits>
struct StoredPiece {
  Block<kBits> block;
  uint32_t group;
  uint32_t row_scale;

  __device__ __forceinline__ void load(const Weight& w, uint32_t row, int column) {
    block = reinterpret_cast<const Block<kBits>*>(row_codes(w, row))[column / unsigned(kBlock)];
    group = load_group(w, group_of(w, row_groups(w, row), column / unsigned(kBlock)));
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
        const float biased =
            __uint_as_float(__byte_perm(quad, 0x4b000000, 0x7440 + 2 * e + (column >> 3 & 1)));
        values[2 * t + e] = (biased - float(0x800000 + (1 << (kBits - 1))) - grid.y) * scale;
      }
    }
  }
};

}  // namespace dynquant
