// The operations of a decode step. Every worker runs each of them, as one or two phases of `Worker::share`.
//
// One worker makes the whole sum for an output, or for a fixed part of it, so no result depends on who did
// what.
#pragma once

#include "floats.h"

namespace dynquant::DYNQUANT_ISA {

// Deals out scratch memory in pieces that are aligned to cache lines. Without memory it only counts.
struct Arena {
  uintptr_t start = 0;
  size_t used = 0;

  template <typename T>
  T* take(int64_t count) {
    T* const piece = reinterpret_cast<T*>(start + used);
    used += ceil_div(count * sizeof(T), 64) * 64;
    return piece;
  }
};

// Each operation starts again from empty arenas.
struct Memory {
  Arena shared, own;
};

template <typename Body>
void share(Worker& worker, int64_t count, int64_t grain, const Body& body) {
  const Worker::Items items = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  worker.share(count, grain, items, &body);
}

// With no worker, these only take their memory, which measures it.
void run_product(const step::Product& op, Memory& memory, Worker* worker);
void run_attend(const step::Attend& op, int index, Memory& memory, Worker* worker);

}  // namespace dynquant::DYNQUANT_ISA
