// Software prefetch. An address is an integer because it may lie past the weight.
#pragma once

#include "vector.h"

namespace dynquant::DYNQUANT_ISA {

constexpr size_t kCacheLine = 64;

DYNQUANT_OP void prefetch(uintptr_t address, size_t step, int count) {
  for (int i = 0; i < count; ++i) __builtin_prefetch(reinterpret_cast<const void*>(address + i * step));
}

DYNQUANT_OP void prefetch_run(uintptr_t address, size_t bytes) {
  prefetch(address, kCacheLine, ceil_div(bytes, kCacheLine));
}

}  // namespace dynquant::DYNQUANT_ISA
