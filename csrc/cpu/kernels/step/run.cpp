// Runs a decode step in one parallel region, and holds its two small operations.
#include "operations.h"

namespace dynquant::DYNQUANT_ISA {
namespace {

void route_row(const step::Route& op, int64_t row, float* powers) {
  memcpy(powers, op.logits + row * op.count, op.count * sizeof *powers);
  const float all = exponentiate(powers, op.count).sum;
  float *const weights = op.weights + row * op.slots, chosen = 0;
  for (int slot = 0; slot < op.slots; ++slot) {
    int best = 0;
    for (int expert = 1; expert < op.count; ++expert) best = powers[expert] > powers[best] ? expert : best;
    op.experts[row * op.slots + slot] = best;
    chosen += weights[slot] = powers[best];
    powers[best] = -1;
  }
  // A NaN among the logits reaches the weights either way.
  for (int slot = 0; slot < op.slots; ++slot) weights[slot] /= op.normalised && all == all ? chosen : all;
}

void add_row(const step::Add& op, int64_t row, float* sum) {
  const int64_t width = op.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    F total{};
    for (int64_t part = row * op.slots; part < (row + 1) * op.slots; ++part) {
      total = fma(load_floats(op.parts + part * width, i, width), splat(op.weights ? op.weights[part] : 1),
                  total);
    }
    store_floats(sum, i, width, total);
  }
  normalise(op.norm, sum, width, sum);
  float* const out = op.out + row * width;
  for (int64_t i = 0; i < width; i += kLanes) {
    store_floats(out, i, width,
                 fma(load_floats(sum, i, width), splat(op.factor), load_floats(out, i, width)));
  }
}

template <typename Op>
void run_rows(const Op& op, void (*run_row)(const Op&, int64_t, float*), int64_t floats, Memory& memory,
              Worker* worker) {
  float* const scratch = memory.own.take<float>(floats);
  if (!worker) return;
  share(*worker, op.rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) run_row(op, row, scratch);
  });
}

void run(const Operation& operation, int index, Memory& memory, Worker* worker) {
  switch (operation.kind) {
    case Operation::Kind::kProduct:
      return run_product(operation.product, memory, worker);
    case Operation::Kind::kAttend:
      return run_attend(operation.attend, index, memory, worker);
    case Operation::Kind::kRoute:
      return run_rows(operation.route, route_row, operation.route.count, memory, worker);
    case Operation::Kind::kAdd:
      return run_rows(operation.add, add_row, operation.add.width, memory, worker);
  }
}

}  // namespace

void run_step(int threads, const Operation* operations, int64_t count, int index) {
  int64_t shared_bytes = 0, own_bytes = 0;
  for (int64_t i = 0; i < count; ++i) {
    Memory counted;
    run(operations[i], index, counted, nullptr);
    shared_bytes = greater(shared_bytes, counted.shared.used);
    own_bytes = greater(own_bytes, counted.own.used);
  }
  const Scratch shared(shared_bytes, 1), own(own_bytes, threads);
  const auto run_all = [&](Worker& worker) {
    for (int64_t i = 0; i < count; ++i) {
      Memory memory = {{uintptr_t(shared.part(0))}, {uintptr_t(own.part(worker.index))}};
      run(operations[i], index, memory, &worker);
    }
  };
  run_workers(
      threads, [](const void* body, Worker& worker) { (*static_cast<decltype(&run_all)>(body))(worker); },
      &run_all);
}

}  // namespace dynquant::DYNQUANT_ISA
