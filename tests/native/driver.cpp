// Prints the name of the best path, then runs the calls that test_neon.py writes to standard input.
//
// A call is a kernel's number, a count, and that many arguments, all as 64-bit integers. An argument is a
// kind and a value; for a buffer the value is a size, and an input's bytes follow. The outputs' bytes are the
// reply.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "paths.h"

using namespace dynquant;

enum Kernel { kDequantize, kFit, kMatmul, kStep, kSearch, kTransposed };
enum Kind { kInteger, kInput, kOutput, kBoth };

struct Argument {
  int64_t kind, value;
  std::vector<char> bytes;

  template <typename T>
  operator T() {
    if constexpr (std::is_pointer_v<T>) {
      return kind == kInteger ? nullptr : reinterpret_cast<T>(bytes.data());
    } else {
      return static_cast<T>(value);
    }
  }
};

int64_t read_integer() {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

// The arguments are the threads, the operations, their count and the step's index. Each tensor then follows
// as its address in the other process and its bytes.
void run_step(const Kernels& kernels, std::vector<Argument>& a) {
  uint64_t* const words = a[1];
  for (size_t word = 0; word < a[1].bytes.size() / sizeof *words; ++word) {
    for (size_t i = 4; i < a.size(); i += 2) {
      if (words[word] == uint64_t(a[i].value)) words[word] = uintptr_t(a[i + 1].bytes.data());
    }
  }
  kernels.run_step(a[0], a[1], a[2], a[3]);
}

void run_on_weight(const Kernels& kernels, int64_t kernel, Argument* a) {
  const int threads = *a++;
  const Weight w = {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]};
  a += 13;
  if (kernel == kDequantize) kernels.dequantize(threads, w, a[0], a[1], a[2], a[3], a[4]);
  if (kernel == kFit)
    kernels.fit(threads, w, a[0], a[1], a[2], a[3], {a[4], a[5], a[6], a[7]}, a[8], a[9], a[10]);
  if (kernel == kMatmul) kernels.matmul(threads, w, {a[0], a[1], a[2], a[3], a[4], a[5], a[6]});
  if (kernel == kTransposed) kernels.matmul_transposed(threads, w, a[0], a[1], a[2], a[3]);
}

int main() {
  int best = 0;
  while (runnable_path(best + 1)) ++best;
  const Kernels& kernels = *runnable_path(best)->kernels;
  puts(runnable_path(best)->name);
  for (;;) {
    fflush(stdout);
    const int64_t kernel = read_integer();
    std::vector<Argument> arguments(read_integer());
    for (Argument& argument : arguments) {
      argument.kind = read_integer();
      argument.value = read_integer();
      if (argument.kind != kInteger) argument.bytes.assign(argument.value, -1);
      if ((argument.kind == kInput || argument.kind == kBoth) &&
          fread(argument.bytes.data(), argument.value, 1, stdin) != 1)
        return 1;
    }
    Argument* const a = arguments.data();
    if (kernel == kStep) {
      run_step(kernels, arguments);
    } else if (kernel == kSearch) {
      kernels.search_trellis(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    } else {
      run_on_weight(kernels, kernel, a);
    }
    for (const Argument& argument : arguments) {
      if (argument.kind >= kOutput) fwrite(argument.bytes.data(), 1, argument.value, stdout);
    }
  }
}
