// Decodes rows to floats, with one column in each lane, by the same arithmetic as `PackedWeight.decode`.
#include "columns.h"
#include "trellis.h"
#include "trellis/decode.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

constexpr int64_t kTaskWeights = 1 << 15, kTasksPerThread = 4;

// Writes whole blocks. `col_scale` has that length too, or is null.
template <int kBits>
void decode_blocks(const uint32_t* codes, int blocks, int group_shift, const float* scales,
                   const float* centres, const float* col_scale, char* out, Dtype dtype) {
  for (int block = 0; block < blocks; ++block, codes += kBits) {
    const F scale = splat(scales[block >> group_shift]), centre = splat(centres[block >> group_shift]);
    DYNQUANT_UNROLL for (int column = 0; column < kBlock; column += kLanes) {
      F value = (signed_codes<kBits>(codes, column) - centre) * scale;
      if (col_scale) value *= load<F>(col_scale + block * kBlock + column);
      store_floats(out, value, dtype);
      out += kLanes * size_of(dtype);
    }
  }
}

// One thread's memory, and the expert whose columns it describes.
struct Workspace {
  int64_t expert;
  float *col_scale, *stored, *scales, *centres;
  uint32_t* source;  // for each column of the output, the stored one

  static size_t bytes(const Weight& w) { return (3 * columns(w) + 2 * groups(w)) * sizeof(float); }
  static int64_t columns(const Weight& w) { return int64_t(w.blocks) * kBlock; }
  static int64_t groups(const Weight& w) { return w.groups_per_row + kLanes; }

  Workspace(const Weight& w, void* memory)
      : expert(-1),
        col_scale(static_cast<float*>(memory)),
        stored(col_scale + columns(w)),
        scales(stored + columns(w)),
        centres(scales + groups(w)),
        source(reinterpret_cast<uint32_t*>(centres + groups(w))) {}

  void describe(const Weight& w, int64_t wanted) {
    if (wanted == expert) return;
    expert = wanted;
    for (int column = 0; w.col_scale && column < columns(w); column += kLanes) {
      store(col_scale + column, load_floats(w.col_scale + expert * w.k, column, w.k, Dtype::kBFloat16));
    }
    if (!w.perm) return;
    // A damaged permutation may leave columns out.
    memset(source, 0, w.k * sizeof *source);
    for (int column = 0; column < w.k; ++column)
      source[lesser(uint32_t(w.perm[expert * w.k + column]), w.k - 1)] = column;
  }
};

}  // namespace

void dequantize(int threads, const Weight& w, const int64_t* indices, int64_t start, int64_t count, void* out,
                Dtype dtype) {
  const auto decode = with_width(w.bits, [](auto width) { return decode_blocks<decltype(width)::value>; });
  const int64_t task_rows = greater(ceil_div(kTaskWeights, w.k), count / (kTasksPerThread * threads));
  const int64_t row_bytes = w.k * size_of(dtype);
  const Scratch scratch(Workspace::bytes(w), threads);
  parallel_for(threads, ceil_div(count, task_rows), [&](int64_t task, int worker) {
    Workspace space(w, scratch.part(worker));
    for (int64_t i = task * task_rows; i < lesser(count, (task + 1) * task_rows); ++i) {
      const int64_t row = indices ? indices[i] : start + i;
      space.describe(w, row / w.n);
      void* const to = static_cast<char*>(out) + i * row_bytes;
      if (trellis::is_trellis(w)) {
        decode_trellis_row(w, row, space.col_scale, space.stored, space.source, to, dtype);
        continue;
      }
      decode_row_groups(w, row, space.scales, space.centres);
      void* const first = w.perm || w.k % kBlock ? space.stored : to;
      decode(w.codes + row * w.blocks * w.bits, w.blocks, w.group_shift, space.scales, space.centres,
             w.col_scale ? space.col_scale : nullptr, static_cast<char*>(first), dtype);
      if (w.perm && dtype == Dtype::kFloat32) {
        gather(static_cast<uint32_t*>(first), space.source, w.k, static_cast<uint32_t*>(to));
      } else if (w.perm) {
        gather(static_cast<uint16_t*>(first), space.source, w.k, static_cast<uint16_t*>(to));
      } else if (first != to) {
        memcpy(to, first, row_bytes);
      }
    }
  });
}

}  // namespace dynquant::DYNQUANT_ISA
