// Moving eight stored columns at a time between dense rows and registers, through the permutation and the
// scale.
#pragma once

#include "weights.cuh"

namespace dynquant {

// One expert's columns. Either pointer may be null.
struct Columns {
  const uint16_t* scale;
  const int32_t* perm;
  int k;

  // Whether eight stored columns are an aligned vector of a dense row.
  __device__ __forceinline__ bool contiguous() const { return !perm && k % 8 == 0; }
};

__device__ __forceinline__ Columns columns_of(const Weight& w, uint32_t expert) {
  const uint64_t start = uint64_t(expert) * uint32_t(w.k);
  return {w.col_scale ? w.col_scale + start : nullptr, w.perm ? w.perm + start : nullptr, w.k};
}

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

template <typename T, int kCount>
__device__ __forceinline__ void store_vector(T* to, const float (&values)[kCount]) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(to + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  } else {
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs.at[i] = bit_cast<uint32_t>(make_pair<T>(values[2 * i], values[2 * i + 1]));
    }
    *reinterpret_cast<Vector<uint32_t, kCount / 2>*>(to) = pairs;
  }
}

// Stored columns `first` to `first` + 7: their scales, and where they are in a dense row.
class Piece {
 public:
  __device__ __forceinline__ Piece(const Columns& columns, int first)
      : count_(columns.k - first), contiguous_(columns.contiguous()) {
#pragma unroll
    for (int i = 0; i < 8; ++i) place_.at[i] = first + i, scales_.at[i / 2] = 0x3f803f80;
    if (columns.k % 8 == 0 && count_ > 0) {
      if (columns.perm) place_ = *reinterpret_cast<const Vector<uint32_t, 8>*>(columns.perm + first);
      if (columns.scale) scales_ = *reinterpret_cast<const Vector<uint32_t, 4>*>(columns.scale + first);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (columns.perm && i < count_) place_.at[i] = columns.perm[first + i];
        if (columns.scale && i < count_) {
          scales_.at[i / 2] =
              __byte_perm(scales_.at[i / 2], columns.scale[first + i], i % 2 ? 0x5410 : 0x3254);
        }
      }
    }
    // Whatever a damaged permutation holds, it cannot reach outside the row.
#pragma unroll
    for (int i = 0; i < 8; ++i) place_.at[i] = min(place_.at[i], uint32_t(columns.k - 1));
  }

  __device__ __forceinline__ uint32_t place(int i) const { return place_.at[i]; }

  // The scaled values; zeros past the end of the row.
  template <typename T>
  __device__ __forceinline__ void read(const T* row, float (&values)[8]) const {
    if (contiguous_ && count_ > 0) {
      Vector<uint32_t, 2 * sizeof(T)> words;
      words = *reinterpret_cast<const decltype(words)*>(row + place_.at[0]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if constexpr (std::is_same_v<T, float>) {
          values[i] = __uint_as_float(words.at[i]) * scale(i);
        } else {
          values[i] = float(bit_cast<T>(uint16_t(words.at[i / 2] >> i % 2 * 16))) * scale(i);
        }
      }
    } else {
      gather(row, values);
    }
  }

  template <typename T>
  __device__ __forceinline__ void gather(const T* row, float (&values)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = float(row[place_.at[i]]) * scale(i);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = i < count_ ? values[i] : 0;
  }

  // Scales the values and stores those that are inside the row.
  template <typename T>
  __device__ __forceinline__ void write(T* row, float (&values)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= scale(i);
    if (contiguous_ && count_ > 0) return store_vector(row + place_.at[0], values);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count_) row[place_.at[i]] = T(values[i]);
    }
  }

 private:
  __device__ __forceinline__ float scale(int i) const {
    return __uint_as_float(i % 2 ? scales_.at[i / 2] & 0xffff0000 : scales_.at[i / 2] << 16);
  }

  Vector<uint32_t, 8> place_;
  Vector<uint32_t, 4> scales_;
  int count_;
  bool contiguous_;
};

}  // namespace dynquant
