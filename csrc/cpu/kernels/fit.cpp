// The search of dynquant_hf/kernels/search.py. Each lane has a row of its own, so no sum crosses lanes.
#include "grid.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// Starts advance together, so that the divisions of one overlap those of the next.
constexpr int kStartsAtOnce = 8;
constexpr int kTaskColumns = 512;

// One group of each row: values over the row scale, and their importance.
struct Group {
  F* values;
  F* mass;
  int length;
};

// Sums over a group, weighted by importance.
struct Moments {
  F error, code, residual, code_code, code_residual;
};

// The `snap_*` functions of dynquant_hf/format/grid.py.
struct Encoding {
  float half;
  bool wide, integer_centre;

  static F nearest_half(F v) {
    uint16_t halves[kLanes];
    store_half(halves, v);
    return load_half(halves);
  }

  F snap_scale(F scale) const {
    if (wide) return nearest_half(clamp(scale, 0x1p-24f, 1));
    constexpr uint32_t kStep = 1u << kMinifloatShift;
    return F((U(clamp(scale, 0x1p-8f, 63.0f / 64)) + kStep / 2) & -kStep);
  }

  F snap_centre(F centre) const {
    if (integer_centre) return round(clamp(centre, -half, half - 1));
    if (wide) return nearest_half(clamp(centre, -16384, 16384));
    return round(clamp(centre * (128 / half), -128, 127)) * (half / 128);
  }
};

// Without `kRefit`, only the error.
template <bool kRefit>
Moments measure(const Group& group, const Grid& grid, float half) {
  const F inverse = 1 / grid.scale;
  Moments sums{};
  for (int column = 0; column < group.length; ++column) {
    const F exact = fma(group.values[column], inverse, grid.centre);
    const F code = round(clamp(exact, -half, half - 1)), residual = exact - code;
    const F weighted_residual = group.mass[column] * residual;
    sums.error = fma(weighted_residual, residual, sums.error);
    if constexpr (kRefit) {
      const F weighted_code = group.mass[column] * code;
      sums.code += weighted_code;
      sums.residual += weighted_residual;
      sums.code_code = fma(weighted_code, code, sums.code_code);
      sums.code_residual = fma(weighted_code, residual, sums.code_residual);
    }
  }
  sums.error = sums.error * grid.scale * grid.scale;
  return sums;
}

Grid refit(const Grid& grid, const Moments& sums, F total, const Encoding& encoding) {
  const F mean_code = sums.code / total, mean_residual = sums.residual / total;
  const F variance = sums.code_code / total - mean_code * mean_code;
  const F covariance = sums.code_residual / total - mean_code * mean_residual;
  const F slope = variance > 0.01f ? covariance / variance : F{};
  const F mean_value = grid.scale * (mean_code + mean_residual - grid.centre);
  const F scale = encoding.snap_scale(grid.scale * (1 + slope));
  return {scale, encoding.snap_centre(mean_code - mean_value / scale)};
}

Grid search_grid(const Group& group, const Search& search, const Encoding& encoding, F& best_error) {
  F low = encoding.wide ? group.values[0] : F{}, high = low, total{};
  for (int column = 0; column < group.length; ++column) {
    low = min(low, group.values[column]);
    high = max(high, group.values[column]);
    total += group.mass[column];
  }
  const F range = high - low, finest = abs(low + high) / 4096;
  Grid best = {splat(1), F{}};
  best_error = splat(__builtin_inff());
  for (int first = 0; first < search.count; first += kStartsAtOnce) {
    const int count = lesser(kStartsAtOnce, search.count - first);
    Grid grids[kStartsAtOnce];
    Moments sums[kStartsAtOnce];
    for (int i = 0; i < count; ++i) {
      const float shrink = search.starts[2 * (first + i)], shift = search.starts[2 * (first + i) + 1];
      const F scale = encoding.snap_scale(max(range * (shrink / (2 * encoding.half - 1)), finest));
      grids[i] = {scale, encoding.snap_centre(-0.5f - ((low + high) / 2 + shift * range) / scale)};
    }
    for (int left = search.rounds - 1; left >= 0; --left) {
      for (int i = 0; i < count; ++i) {
        sums[i] = left ? measure<true>(group, grids[i], encoding.half)
                       : measure<false>(group, grids[i], encoding.half);
        const I better = sums[i].error < best_error;
        best_error = better ? sums[i].error : best_error;
        best = {better ? grids[i].scale : best.scale, better ? grids[i].centre : best.centre};
      }
      for (int i = 0; left && i < count; ++i) grids[i] = refit(grids[i], sums[i], total, encoding);
    }
  }
  return best;
}

template <int kWidth>
DYNQUANT_OP void add_to_plane(U* plane, int quad, U codes) {
  plane[quad / (8 / kWidth)] |= (codes & 0x01010101u * ((1u << kWidth) - 1))
                                << kWidth * (quad % (8 / kWidth));
}

// Rounds a group to its grid and stores the blocks of the first `rows` lanes, `stride` words apart.
template <int kBits>
void pack_group(const Group& group, const Grid& grid, int rows, int64_t stride, uint32_t* out) {
  constexpr int kLow = low_plane(kBits), kHigh = high_plane(kBits), kHalf = 1 << (kBits - 1);
  const F inverse = 1 / grid.scale;
  for (int first = 0; first < group.length; first += kBlock, out += kBits) {
    U codes[kBlock], words[kBits] = {};
    const int count = lesser(kBlock, group.length - first);
    for (int column = 0; column < count; ++column) {
      const F exact = fma(group.values[first + column], inverse, grid.centre);
      codes[column] = U(round_to_int(clamp(exact, -kHalf, kHalf - 1))) + kHalf;
    }
    for (int column = count; column < kBlock; ++column) codes[column] = U{};
    DYNQUANT_UNROLL for (int quad = 0; quad < 8; ++quad) {
      U bytes{};
      DYNQUANT_UNROLL for (int byte = 0; byte < 4; ++byte) bytes |= codes[column_of(quad, byte)] << 8 * byte;
      add_to_plane<kLow>(words, quad, bytes);
      if constexpr (kHigh > 0) add_to_plane<kHigh>(words + kLow, quad, bytes >> kLow);
    }
    for (int row = 0; row < rows; ++row) {
      DYNQUANT_UNROLL for (int word = 0; word < kBits; ++word) out[row * stride + word] = words[word][row];
    }
  }
}

void load_columns(const Rows& matrix, int64_t row, int64_t first, int count, F* out) {
  for (int column = 0; column < count; column += kLanes) {
    U square[kLanes];
    matrix.load_square(row * matrix.stride + (first + column) * sizeof(float), square);
    DYNQUANT_UNROLL for (int i = 0; i < kLanes; ++i) out[column + i] = F(square[i]);
  }
}

}  // namespace

void fit(int threads, const Weight& layout, const float* values, const float* importance,
         int64_t importance_stride, const float* row_scale, const Search& search, uint32_t* codes,
         uint8_t* groups, float* errors) {
  const auto pack = with_width(layout.bits, [](auto width) { return pack_group<decltype(width)::value>; });
  const Encoding encoding = {float(1 << (layout.bits - 1)), layout.wide != 0, search.integer_centre};
  const int64_t length = lesser(layout.blocks, int64_t(1) << layout.group_shift) * kBlock;
  const int64_t words = int64_t(layout.blocks) * layout.bits;
  const int64_t task_groups = ceil_div(kTaskColumns, length),
                spans = ceil_div(layout.groups_per_row, task_groups);
  const size_t stride = layout.k * sizeof(float);
  const Rows value_rows = {reinterpret_cast<const char*>(values), stride, layout.n * stride};
  const Rows mass_rows = {reinterpret_cast<const char*>(importance), stride, layout.n * stride};
  const Scratch scratch(2 * length * sizeof(F), threads);

  parallel_for(threads, ceil_div(layout.n, kLanes) * spans, [&](int64_t task, int worker) {
    const int64_t row = task / spans * kLanes, begin = task % spans * task_groups;
    const int rows = lesser(kLanes, layout.n - row);
    const F scale = load_floats(row_scale, row, layout.n, Dtype::kFloat32),
            inverse = scale > 0 ? 1 / scale : F{};
    F* const memory = static_cast<F*>(scratch.part(worker));
    for (int64_t index = begin; index < lesser(begin + task_groups, layout.groups_per_row); ++index) {
      const int64_t first = index * length;
      const Group group = {memory, memory + length, int(lesser(length, layout.k - first))};
      load_columns(value_rows, row, first, group.length, group.values);
      if (importance_stride) load_columns(mass_rows, row, first, group.length, group.mass);
      for (int column = 0; column < group.length; ++column) {
        group.values[column] *= inverse;
        if (!importance_stride) group.mass[column] = splat(importance[first + column]);
      }
      F error;
      const Grid grid = search_grid(group, search, encoding, error);
      pack(group, grid, rows, words, codes + row * words + first / kBlock * layout.bits);
      const U stored = encoding.wide ? encode_wide(grid) : encode_compact(grid, layout.bits);
      error *= scale * scale;
      for (int lane = 0; lane < rows; ++lane) {
        const int64_t at = (row + lane) * layout.groups_per_row + index;
        errors[at] = error[lane];
        encoding.wide ? store(groups + 4 * at, stored[lane]) : store(groups + 2 * at, uint16_t(stored[lane]));
      }
    }
  });
}

}  // namespace dynquant::DYNQUANT_ISA
