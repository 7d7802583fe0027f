// Threads and scratch memory. Nothing here is inline, so that no copy is compiled for a newer processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dynquant {

using Task = void (*)(const void* context, int64_t index, int worker);

// Runs `task` once for each index below `count`. Concurrent calls of it get distinct workers below `threads`.
// A task must not throw, so its memory is allocated beforehand.
void run_tasks(int threads, int64_t count, Task task, const void* context);

// Whether tasks run on the OpenMP threads of the process, which are torch's, rather than on our own.
bool shares_openmp();

// Uninitialised memory in `parts` of `bytes`, each aligned to a cache line.
class Scratch {
 public:
  Scratch(size_t bytes, size_t parts);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();
  void* part(size_t index) const;

 private:
  size_t stride_;
  char* memory_;
};

}  // namespace dynquant
