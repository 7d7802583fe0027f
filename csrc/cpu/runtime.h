// Threads and scratch memory. Nothing here is inline, so that no copy is compiled for a newer processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dynquant {

using Task = void (*)(const void* context, int64_t index, int worker);

// Runs `task` once for each index below `count`. Concurrent calls of it get distinct workers below `threads`.
// A task must not throw, so its memory is allocated beforehand.
void run_tasks(int threads, int64_t count, Task task, const void* context);

// One of the threads that go through the same series of phases, within one parallel region.
//
// A phase ends when its items are done, whoever did them. No thread waits for another to arrive, so a worker
// that starts late or has lost its core delays the others only while it holds items.
class Worker {
 public:
  struct Progress;
  using Items = void (*)(const void* context, int64_t begin, int64_t end);

  Worker(Progress& progress, int index, int threads);
  // Does some of the next phase's `count` items, in ranges of `grain` or more if there are enough, and
  // returns when all are done. Every worker must give the same count. Only `items` may touch memory that
  // other workers write.
  void share(int64_t count, int64_t grain, Items items, const void* context);

  const int index;

 private:
  Progress& progress_;
  const int threads_;
  int64_t passed_ = 0;  // the items of all earlier phases
};

// Runs `phases` on up to `threads` workers, with the rules of `run_tasks`.
void run_workers(int threads, void (*phases)(const void* context, Worker& worker), const void* context);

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
