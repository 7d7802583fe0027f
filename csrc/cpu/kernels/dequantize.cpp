// Decodes rows to floats, with one column in each lane, by the same arithmetic as `PackedWeight.decode`.
#include "grid.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int64_t kTaskWeights = 1 << 15;

// For each column of a block, where its field lies in a plane.
template <int kWidth>
struct Fields {
  uint32_t word[kBlock] = {}, shift[kBlock] = {};

  constexpr Fields() {
    for (int quad = 0; quad < 8; ++quad) {
      for (int byte = 0; byte < 4; ++byte) {
        word[column_of(quad, byte)] = quad / (8 / kWidth);
        shift[column_of(quad, byte)] = 8 * byte + kWidth * (quad % (8 / kWidth));
      }
    }
  }
};

template <int kWidth>
DYNQUANT_OP U plane_columns(const uint32_t* plane, int column) {
  static constexpr Fields<kWidth> kFields;
  const U words = pick_words<kWidth>(plane, load<U>(kFields.word + column));
  return words >> load<U>(kFields.shift + column) & ((1u << kWidth) - 1);
}

// A row's groups as floats, each array padded to whole vectors.
void decode_groups(const Weight& w, int64_t row, float* scales, float* centres) {
  const size_t size = w.wide ? 4 : 2, total = size * w.groups_per_row * w.experts * w.n;
  const float row_scale = float_from_bits(uint32_t(w.row_scale[row]) << 16);
  for (int group = 0; group < w.groups_per_row; group += kLanes) {
    const size_t offset = (row * w.groups_per_row + group) * size;
    const void* from = w.groups + offset;
    U padded{};
    if (offset + kLanes * size > total) from = memcpy(&padded, from, total - offset);
    const Grid grid = w.wide ? decode_wide(load<U>(from)) : decode_compact(load_shorts(from), w.bits);
    store(scales + group, grid.scale * row_scale);
    store(centres + group, grid.centre);
  }
}

// Writes whole blocks. `col_scale` has that length too, or is null.
template <int kBits>
void decode_blocks(const uint32_t* codes, int blocks, int group_shift, const float* scales,
                   const float* centres, const float* col_scale, char* out, Dtype dtype) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits);
  for (int block = 0; block < blocks; ++block, codes += kBits) {
    const F scale = splat(scales[block >> group_shift]), centre = splat(centres[block >> group_shift]);
    DYNQUANT_UNROLL for (int column = 0; column < kBlock; column += kLanes) {
      U code = plane_columns<kLow>(codes, column);
      if constexpr (kHigh > 0) code |= plane_columns<kHigh>(codes + kLow, column) << kLow;
      F value = (to_float(I(code) - (1 << (kBits - 1))) - centre) * scale;
      if (col_scale) value *= load<F>(col_scale + block * kBlock + column);
      store_floats(out, value, dtype);
      out += kLanes * size_of(dtype);
    }
  }
}

template <typename T>
void scatter(const T* stored, const int32_t* perm, int k, T* out) {
  // Columns that a damaged permutation leaves out must not show old memory.
  memset(out, 0, k * sizeof(T));
  for (int column = 0; column < k; ++column) out[lesser(uint32_t(perm[column]), k - 1)] = stored[column];
}

}  // namespace

void dequantize(int threads, const Weight& w, const int64_t* indices, int64_t start, int64_t count, void* out,
                Dtype dtype) {
  const auto decode = with_width(w.bits, [](auto width) { return decode_blocks<decltype(width)::value>; });
  const int64_t columns = int64_t(w.blocks) * kBlock, groups = w.groups_per_row + kLanes;
  const int64_t task_rows = ceil_div(kTaskWeights, columns), row_bytes = w.k * size_of(dtype);
  const Scratch scratch(2 * (columns + groups) * sizeof(float), threads);
  parallel_for(threads, ceil_div(count, task_rows), [&](int64_t task, int worker) {
    float* const col_scale = static_cast<float*>(scratch.part(worker));
    float *const staged = col_scale + columns, *const scales = staged + columns,
                 *const centres = scales + groups;
    int64_t expert = -1;
    for (int64_t i = task * task_rows; i < lesser(count, (task + 1) * task_rows); ++i) {
      const int64_t row = indices ? indices[i] : start + i;
      if (row / w.n != expert) {
        expert = row / w.n;
        for (int column = 0; w.col_scale && column < columns; column += kLanes) {
          store(col_scale + column, load_floats(w.col_scale + expert * w.k, column, w.k, Dtype::kBFloat16));
        }
      }
      decode_groups(w, row, scales, centres);
      void* const to = static_cast<char*>(out) + i * row_bytes;
      void* const first = w.perm || columns != w.k ? staged : to;
      decode(w.codes + row * w.blocks * w.bits, w.blocks, w.group_shift, scales, centres,
             w.col_scale ? col_scale : nullptr, static_cast<char*>(first), dtype);
      if (w.perm && dtype == Dtype::kFloat32) {
        scatter(static_cast<uint32_t*>(first), w.perm + expert * w.k, w.k, static_cast<uint32_t*>(to));
      } else if (w.perm) {
        scatter(static_cast<uint16_t*>(first), w.perm + expert * w.k, w.k, static_cast<uint16_t*>(to));
      } else if (first != to) {
        memcpy(to, first, row_bytes);
      }
    }
  });
}

}  // namespace dynquant::DYNQUANT_ISA
