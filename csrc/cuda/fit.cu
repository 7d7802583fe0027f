// The search for each group's grid. dynquant_hf/kernels/search.py is its specification.
//
// Four to 32 neighbouring lanes share a group, with eight columns each in registers. Only a group that is a
// whole row has more, which its warp reads again in every round.
#include "columns.cuh"

namespace dynquant {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxStarts = 64;

struct FitArgs {
  Weight w;
  const float* values;
  const float* importance;
  const float* row_scale;
  float* error;
  int importance_stride;
  int lanes;
  int start_count;
  int rounds;
  int integer_centre;
  float2 starts[kMaxStarts];
};

struct Grid {
  float scale, centre;
};

// Eight columns. Those past the end of the row repeat its last value, with no mass.
struct Sample {
  float values[8], mass[8];
};

struct Moments {
  float error, code, residual, code_code, code_residual;
};

__device__ float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

__device__ uint32_t scale_byte(float scale) {
  const uint32_t pattern = __float_as_uint(clamp(scale, 1.0f / 256, 63.0f / 64));
  return ((pattern + (1 << (kMinifloatShift - 1))) >> kMinifloatShift) - kMinifloatBias;
}

__device__ float snap_scale(const FitArgs& a, float scale) {
  return a.w.wide ? float(half(clamp(scale, 0x1p-24f, 1))) : compact_scale(scale_byte(scale));
}

__device__ float snap_centre(const FitArgs& a, float centre) {
  const float middle = 1 << (a.w.bits - 1);
  if (a.integer_centre) return clamp(rintf(centre), -middle, middle - 1);
  if (a.w.wide) return float(half(clamp(centre, -16384, 16384)));
  return clamp(rintf(centre * (256 >> a.w.bits)), -128, 127) * (middle / 128);
}

// Adding 1.5 * 2^23 rounds to the nearest even integer, faster than the rounding instruction.
__device__ float nearest_code(float exact, float middle) {
  return __fadd_rn(clamp(exact, -middle, middle - 1), 0x1.8p23f) - 0x1.8p23f;
}

template <typename Combine>
__device__ float across(int lanes, float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < 4 || distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ float total(int lanes, float value) {
  return across(lanes, value, [](float a, float b) { return a + b; });
}

// One lane's share of a group.
class Share {
 public:
  __device__ Share(const FitArgs& a, int64_t row, int column)
      : values_(a.values + row * a.w.k),
        mass_(a.importance + row * a.importance_stride),
        factor_(a.row_scale[row] > 0 ? 1 / a.row_scale[row] : 0),
        k_(a.w.k),
        column_(column),
        turns_(a.lanes == 32 ? ceil_div(a.w.k, 256) : 1),
        first_(load(column)) {}

  // Calls `visit(sample, column)` the same number of times in every lane of the warp.
  template <typename Visit>
  __device__ void each(Visit visit) const {
    visit(first_, column_);
#pragma unroll 1
    for (int turn = 1; turn < turns_; ++turn) visit(load(column_ + 256 * turn), column_ + 256 * turn);
  }

 private:
  __device__ Sample load(int column) const {
    Sample sample;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sample.values[i] = values_[min(column + i, k_ - 1)] * factor_;
      sample.mass[i] = column + i < k_ ? mass_[column + i] : 0;
    }
    return sample;
  }

  const float *values_, *mass_;
  float factor_;
  int k_, column_, turns_;
  Sample first_;
};

__device__ Moments measure(const FitArgs& a, const Share& share, Grid grid) {
  const float inverse = 1 / grid.scale, middle = 1 << (a.w.bits - 1);
  Moments m{};
  share.each([&](const Sample& sample, int) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float exact = fmaf(sample.values[i], inverse, grid.centre);
      const float code = nearest_code(exact, middle), residual = exact - code;
      const float mass_code = sample.mass[i] * code, mass_residual = sample.mass[i] * residual;
      m.error += mass_residual * residual, m.code += mass_code, m.residual += mass_residual;
      m.code_code += mass_code * code, m.code_residual += mass_code * residual;
    }
  });
  return {total(a.lanes, m.error), total(a.lanes, m.code), total(a.lanes, m.residual),
          total(a.lanes, m.code_code), total(a.lanes, m.code_residual)};
}

// The least-squares grid for the codes that `grid` gave.
__device__ Grid refine(const FitArgs& a, Grid grid, const Moments& m, float mass) {
  const float mean_code = m.code / mass, mean_residual = m.residual / mass;
  const float variance = m.code_code / mass - mean_code * mean_code;
  const float covariance = m.code_residual / mass - mean_code * mean_residual;
  const float slope = variance > 0.01f ? covariance / variance : 0;
  const float mean_value = grid.scale * (mean_code + mean_residual - grid.centre);
  const float scale = snap_scale(a, grid.scale * (1 + slope));
  return {scale, snap_centre(a, mean_code - mean_value / scale)};
}

// Four neighbouring lanes hold a block. `pairs[t]` has this lane's two codes of quad 2t + h, 16 bits apart.
template <int kBits>
__device__ void store_block(const uint32_t (&pairs)[4], int column, uint32_t* to) {
  uint32_t words[kBits] = {};
#pragma unroll
  for (int quad = 0; quad < 8; ++quad) {
    pack_quad<kBits>(words, quad, quad % 2 == column / 16 % 2 ? pairs[quad / 2] << (column & 8) : 0);
  }
#pragma unroll
  for (int i = 0; i < kBits; ++i) {
    words[i] |= __shfl_xor_sync(kAllLanes, words[i], 1);
    words[i] |= __shfl_xor_sync(kAllLanes, words[i], 2);
    if (to && i % 4 == column / 8 % 4) to[i] = words[i];
  }
}

__global__ void __launch_bounds__(kThreads) fit_kernel(const __grid_constant__ FitArgs a) {
  const Weight& w = a.w;
  const int64_t groups = int64_t(w.n) * w.groups_per_row;
  const int64_t index = int64_t(blockIdx.x) * (kThreads / a.lanes) + threadIdx.x / a.lanes;
  // Lanes past the last group repeat it, so that whole warps take part in every shuffle.
  const int64_t group = min(index, groups - 1), row = group / w.groups_per_row;
  const int lane = threadIdx.x % a.lanes;
  await_inputs();
  const Share share(a, row, 8 * (int(group - row * w.groups_per_row) * a.lanes + lane));

  float low = w.wide ? INFINITY : 0, high = -low, mass = 0;
  share.each([&](const Sample& sample, int) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      low = fminf(low, sample.values[i]), high = fmaxf(high, sample.values[i]), mass += sample.mass[i];
    }
  });
  low = across(a.lanes, low, [](float x, float y) { return fminf(x, y); });
  high = across(a.lanes, high, [](float x, float y) { return fmaxf(x, y); });
  mass = total(a.lanes, mass);

  Grid best{1, 0};
  float best_error = INFINITY;
  for (int start = 0; start < a.start_count; ++start) {
    const float step = (high - low) * (a.starts[start].x / ((1 << w.bits) - 1));
    const float scale = snap_scale(a, fmaxf(step, fabsf(low + high) / 4096));
    Grid grid{scale, snap_centre(a, -0.5f - ((low + high) / 2 + a.starts[start].y * (high - low)) / scale)};
    for (int round = 0; round < a.rounds; ++round) {
      const Moments moments = measure(a, share, grid);
      const float error = moments.error * grid.scale * grid.scale;
      if (error < best_error) best_error = error, best = grid;
      if (round + 1 < a.rounds) grid = refine(a, grid, moments, mass);
    }
  }

  const float inverse = 1 / best.scale, middle = 1 << (w.bits - 1);
  share.each([&](const Sample& sample, int column) {
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float code = nearest_code(fmaf(sample.values[i], inverse, best.centre), middle) + middle;
      if (column + i < w.k) pairs[i / 2] |= uint32_t(code) << 16 * (i % 2);
    }
    const bool stored = index < groups && column / kBlock < w.blocks;
    uint32_t* to = stored ? const_cast<uint32_t*>(row_codes(w, row)) + column / kBlock * w.bits : nullptr;
    with_bits(w.bits, [&](auto bits) { store_block<bits.value>(pairs, column, to); });
  });
  if (index >= groups || lane != 0) return;
  a.error[group] = best_error * (a.row_scale[row] * a.row_scale[row]);
  uint8_t* bytes = const_cast<uint8_t*>(w.groups);
  if (w.wide) {
    reinterpret_cast<half2*>(bytes)[group] = __floats2half2_rn(best.scale, best.centre);
  } else {
    const int centre = clamp(rintf(best.centre * (256 >> w.bits)), -128, 127);
    reinterpret_cast<uint16_t*>(bytes)[group] = scale_byte(best.scale) | (centre & 0xff) << 8;
  }
}

}  // namespace

const char* fit(const Weight& w, const float* values, const float* importance, int importance_rows,
                const float* row_scale, float* error, const float* starts, int start_count, int rounds,
                int integer_centre, int device, void* stream) {
  if (start_count > kMaxStarts) return "a search has at most 64 starts";
  const int lanes = 4 << std::min(w.group_shift, 3), stride = importance_rows > 1 ? w.k : 0;
  FitArgs args{w, values, importance, row_scale, error, stride, lanes, start_count, rounds, integer_centre};
  std::copy_n(starts, 2 * start_count, &args.starts[0].x);
  const int64_t blocks = ceil_div(int64_t(w.n) * w.groups_per_row, kThreads / lanes);
  if (blocks > INT32_MAX) return "too many groups for one launch";
  const Queue queue(device, stream);
  return launch<fit_kernel>(queue, blocks, kThreads, 0, args);
}

}  // namespace dynquant
