// The Viterbi search of dynquant_hf/kernels/viterbi.py, with one state in each lane.
//
// Windows are bit-reversed here. A window then leads from the state in its high bits to the state in its low
// bits, so neighbouring windows reach neighbouring states and no minimum crosses lanes. Every column's costs
// are kept, and the traceback repeats the few comparisons that lie on the best path.
#include "kernels/vector.h"
#include "trellis.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

using trellis::kWindow, trellis::kWindowMask;

constexpr int kWindows = 1 << kWindow;
constexpr int64_t kTaskRows = 8;

DYNQUANT_OP uint32_t reversed(uint32_t window) {
  window = (window & 0x555) << 1 | (window >> 1 & 0x555);
  window = (window & 0x333) << 2 | (window >> 2 & 0x333);
  return (window & 0xf) << 8 | (window & 0xf0) | window >> 8;
}

// Costs in 16 bits, which saturate. That can only make a path look cheaper than it is, so a best path whose
// own cost is below `kTrusted` is the true one.
template <int kBits>
struct ShortCosts {
  using Cost = uint16_t;
  using Vector = Shorts;
  // Levels are multiplied by `kScale`, and errors then doubled, so that a unit of cost is about a tenth of
  // the width's mean squared error, or less.
  static constexpr int kScale = kBits == 2   ? 32
                                : kBits == 3 ? 48
                                             : 64,
                       kDoublings = kBits > 4 ? kBits - 4 : 0;
  static constexpr float kUnit = 32768.0f / (kScale * kScale << 2 * kDoublings);
  // Every minimum starts from `kUnreached`, which leaves room to add a square.
  static constexpr Cost kUnreached = 32767, kTrusted = 32000;

  static bool holds(float aim) { return __builtin_fabsf(aim) * kScale <= 32767; }
  static Cost stored(float level) { return int16_t(round_to_int(splat(level * kScale))[0]); }
  DYNQUANT_OP Vector extend(Vector cost, Vector aim, Vector level) {
    return add_squared_error<kDoublings>(cost, aim, level);
  }
};

// For the few rows whose aims are too far from any path. Nothing is fused, so all paths agree.
struct FloatCosts {
  using Cost = float;
  using Vector = F;
  static constexpr float kUnit = 1, kUnreached = 1e30f, kTrusted = __builtin_inff();

  static Cost stored(float level) { return level; }
  DYNQUANT_OP Vector extend(Vector cost, Vector aim, Vector level) {
    return (aim - level) * (aim - level) + cost;
  }
};

template <typename Cost, int kRepeats>
struct Repeats {
  uint8_t bytes[sizeof(U)] = {};

  constexpr Repeats() {
    for (size_t i = 0; i < sizeof(U); ++i)
      bytes[i] = i / sizeof(Cost) / kRepeats * sizeof(Cost) + i % sizeof(Cost);
  }
};

// Each of the costs at `from`, `kRepeats` times in a row. Reads up to 16 bytes.
template <typename Vector, int kRepeats, typename Cost>
DYNQUANT_OP Vector spread(const Cost* from) {
  if constexpr (kRepeats * sizeof(Cost) >= sizeof(Vector)) {
    return *from - Vector{};
  } else {
    static constexpr Repeats<Cost, kRepeats> kIndex;
    return Vector(pick_bytes(from, load<U>(kIndex.bytes)));
  }
}

template <int kBits, typename Costs>
class Viterbi {
  using Cost = typename Costs::Cost;
  using Vector = typename Costs::Vector;
  static constexpr int kStates = kWindows >> kBits, kBranches = 1 << kBits;
  static constexpr int kWidth = sizeof(Vector) / sizeof(Cost);
  // Vectors of states whose minima are taken side by side.
  static constexpr int kVectors = kStates / kWidth < 4 ? kStates / kWidth : 4;

 public:
  Viterbi() {
    for (int window = 0; window < kWindows; ++window) {
      const int level = trellis::level(reversed(window), kBits);
      levels_[window] = Costs::stored(level);
      arriving_[window % kStates * kBranches + window / kStates] = level;
    }
  }

  // Returns false, with nothing written, if the costs overflowed.
  bool search(const float* aim, int columns, int32_t previous, int keep, void* memory, int32_t* out) const {
    Cost* costs = static_cast<Cost*>(memory);
    for (int state = 0; state < kStates; ++state) costs[state] = Costs::kUnreached;
    costs[reversed(previous & kWindowMask) % kStates] = 0;
    for (int column = 0; column < columns; ++column, costs += kStates) advance(aim[column], costs);

    int state = 0;
    Cost best = costs[0];
    for (int other = 1; other < kStates; ++other) best = costs[other] < best ? costs[other] : best;
    while (costs[state] > best) ++state;
    if (best > Costs::kTrusted) return false;
    for (int column = columns - 1; column >= 0; --column) {
      const int window = best_window(aim[column], costs -= kStates, state);
      if (column < keep) out[column] = reversed(window);
      state = window >> kBits;
    }
    return true;
  }

 private:
  // Writes the next column's costs after `costs`.
  void advance(float target, Cost* costs) const {
    const Vector aim = Costs::stored(target) - Vector{};
    for (int first = 0; first < kStates; first += kVectors * kWidth) {
      const Cost *const from = costs + (first >> kBits), *const levels = levels_ + first;
      Vector best[kVectors];
      DYNQUANT_UNROLL for (Vector& some : best) some = Costs::kUnreached - Vector{};
      _Pragma("GCC unroll 4") for (int branch = 0; branch < kBranches; ++branch) {
        DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vector cost =
              spread<Vector, kBranches>(from + branch * (kStates >> kBits) + (v * kWidth >> kBits));
          const Vector level = load<Vector>(levels + branch * kStates + v * kWidth);
          best[v] = min(best[v], Costs::extend(cost, aim, level));
        }
      }
      DYNQUANT_UNROLL for (int v = 0; v < kVectors; ++v) store(costs + kStates + first + v * kWidth, best[v]);
    }
  }

  // The cheapest window into `state`. A positive float's bits sort as it does, and the branch rides in the
  // lowest. To spare those bits, costs are counted from just below the least, which is known.
  int best_window(float aim, const Cost* costs, int state) const {
    const float floor = costs[kStates + state] - 2.0f;
    costs += state >> kBits;
    constexpr int kCount = kBranches < kLanes ? kBranches : kLanes;
    I keys = I{} + INT32_MAX;
    DYNQUANT_UNROLL for (int first = 0; first < kBranches; first += kLanes) {
      std::conditional_t<kWidth == kLanes, F, I> some{};
      I branches{};
      DYNQUANT_UNROLL for (int lane = 0; lane < kCount; ++lane) {
        some[lane] = costs[(first + lane) * (kStates >> kBits)];
        branches[lane] = first + lane;
      }
      const F error = aim - load<F>(arriving_ + state * kBranches + first);
      const F excess = error * error * (1 / Costs::kUnit) + __builtin_convertvector(some, F) - floor;
      const I key = (I(excess) & -kBranches) | branches;
      keys = key < keys ? key : keys;
    }
    int32_t best = keys[0];
    _Pragma("GCC unroll 1") for (int lane = 0; lane < kCount; ++lane) best =
        keys[lane] < best ? keys[lane] : best;
    return (best & (kBranches - 1)) * kStates + state;
  }

  alignas(Vector) Cost levels_[kWindows];
  float arriving_[kWindows + kLanes] = {};  // the levels again, as [states, branches]
};

template <int kBits>
void search_row(const float* aim, int columns, int32_t previous, int keep, void* memory, int32_t* out) {
  static const Viterbi<kBits, ShortCosts<kBits>> quick;
  static const Viterbi<kBits, FloatCosts> sure;
  bool fits = true;
  for (int column = 0; column < columns; ++column) fits &= ShortCosts<kBits>::holds(aim[column]);
  if (!fits || !quick.search(aim, columns, previous, keep, memory, out))
    sure.search(aim, columns, previous, keep, memory, out);
}

}  // namespace

void search_trellis(int threads, const float* aim, const int32_t* previous, int64_t rows, int columns,
                    int bits, int keep, int32_t* out) {
  const auto search = with_trellis_width(bits, [](auto width) { return search_row<decltype(width)::value>; });
  const Scratch scratch((columns + 1) * (kWindows >> bits) * sizeof(float), threads);
  parallel_for(threads, ceil_div(rows, kTaskRows), [&](int64_t task, int worker) {
    for (int64_t row = task * kTaskRows; row < lesser(rows, (task + 1) * kTaskRows); ++row)
      search(aim + row * columns, columns, previous[row], keep, scratch.part(worker), out + row * keep);
  });
}

}  // namespace dynquant::DYNQUANT_ISA
