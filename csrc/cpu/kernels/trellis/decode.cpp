// Decodes a row to floats, with one column in each lane.
#include "decode.h"

#include "rotation.h"
#include "trellis.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

// Where a column's window starts, in bits from the start of the word before its block.
constexpr int start_of(int column, int bits) { return 32 + (column + 1) * bits - trellis::kWindow; }

// For each column of a block, where its window lies among the bytes from its vector's first.
template <int kBits>
struct Places {
  uint32_t bytes[kBlock] = {}, shift[kBlock] = {};

  constexpr Places() {
    for (int column = 0; column < kBlock; ++column) {
      const int start = start_of(column, kBits) - start_of(column / kLanes * kLanes, kBits) / 8 * 8;
      bytes[column] = start / 8 * 0x01010101 + 0x02020100;
      shift[column] = start % 8;
    }
  }
};

template <int kBits>
DYNQUANT_OP U windows_from(const uint32_t* before, int column) {
  const int start = start_of(column, kBits);
  const char* const from = reinterpret_cast<const char*>(before) + start / 8;
  if constexpr (kLanes == 4) {  // one word holds four windows at every width
    const uint32_t word = load<uint32_t>(from) >> start % 8;
    return U{word, word >> kBits, word >> 2 * kBits, word >> 3 * kBits} & trellis::kWindowMask;
  } else {
    static constexpr Places<kBits> kPlaces;
    const U words = pick_bytes(from, load<U>(kPlaces.bytes + column));
    return words >> load<U>(kPlaces.shift + column) & trellis::kWindowMask;
  }
}

template <int kBits>
void decode_levels(const uint32_t* before, int blocks, float* out) {
  for (int block = 0; block < blocks; ++block, before += kBits, out += kBlock) {
    DYNQUANT_UNROLL for (int column = 0; column < kBlock; column += kLanes) {
      const U hashes = windows_from<kBits>(before, column) * trellis::multiplier(kBits);
      store(out + column, to_float(sum_bytes(hashes) - trellis::kMiddle));
    }
  }
}

}  // namespace

void decode_trellis_row(const Weight& w, int64_t row, const float* col_scale, float* values, uint32_t* words,
                        void* out, Dtype dtype) {
  // In a copy, the first block has a word before it and the last may be overread.
  const int64_t count = int64_t(w.blocks) * w.bits, k = w.k;
  words[0] = trellis::lead_word(w.bits);
  memcpy(words + 1, w.codes + row * count, count * sizeof *words);
  with_trellis_width(w.bits,
                     [&](auto width) { decode_levels<decltype(width)::value>(words, w.blocks, values); });
  unrotate(values, k);
  const float row_scale = float_from_bits(uint32_t(w.row_scale[row]) << 16);
  for (int64_t column = 0; column < k; column += kLanes)
    store_floats(out, column, k, load<F>(values + column) * load<F>(col_scale + column) * row_scale, dtype);
}

}  // namespace dynquant::DYNQUANT_ISA
