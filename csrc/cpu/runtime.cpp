#include "runtime.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace dynquant {
namespace {

constexpr size_t kCacheLine = 64;

struct Job {
  Task task;
  const void* context;
  int64_t count;
  std::atomic<int64_t> next{0};
  std::atomic<int> workers{0};
};

void work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  const int worker = job.workers.fetch_add(1, std::memory_order_relaxed);
  for (int64_t index; (index = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;) {
    job.task(job.context, index, worker);
  }
}

// What `#pragma omp parallel` compiles to; the GNU, LLVM and Intel runtimes all export it. Looking it up
// finds the runtime that torch has loaded, whereas linking one could add a second whose threads spin against
// torch's.
using OpenMpParallel = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

OpenMpParallel openmp_parallel() {
  static const auto function = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return function;
}

// For a process without OpenMP. The threads sleep between jobs and last as long as the process.
class Pool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    // A forked child has none of the threads, and a second caller need not wait for the first.
    if (getpid() != owner_ || !turn.try_lock()) return work(&job);
    try {
      for (; started_ < helpers; ++started_) std::thread(&Pool::serve, this).detach();
    } catch (const std::system_error&) {
      helpers = started_;
    }
    std::unique_lock<std::mutex> lock(mutex_);
    job_ = &job;
    vacancies_ = helpers;
    lock.unlock();
    posted_.notify_all();
    work(&job);
    lock.lock();
    vacancies_ = 0;
    finished_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++busy_;
      Job* job = job_;
      lock.unlock();
      work(job);
      lock.lock();
      if (--busy_ == 0) finished_.notify_one();
    }
  }

  const pid_t owner_ = getpid();
  std::mutex turn_, mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  int started_ = 0, vacancies_ = 0, busy_ = 0;
};

// The wait is usually over in microseconds. If not, the thread that is waited for may need this core.
void wait_for(const std::atomic<int64_t>& done, int64_t wanted) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpinning{10}, kYielding{200}, kNap{50};
  const auto waiting = [&] { return done.load(std::memory_order_acquire) < wanted; };
  if (!waiting()) return;
  for (const auto start = Clock::now(); waiting();) {
    const auto waited = Clock::now() - start;
    if (waited > kYielding) {
      std::this_thread::sleep_for(kNap);
    } else if (waited > kSpinning) {
      std::this_thread::yield();
    }
  }
}

}  // namespace

// Items are numbered through all the phases.
struct Worker::Progress {
  alignas(2 * kCacheLine) std::atomic<int64_t> taken{0};
  alignas(2 * kCacheLine) std::atomic<int64_t> done{0};
};

Worker::Worker(Progress& progress, int index, int threads)
    : index(index), progress_(progress), threads_(threads) {}

void Worker::share(int64_t count, int64_t grain, Items items, const void* context) {
  const int64_t end = passed_ + count;
  // Long ranges stream from memory best, so each worker opens with most of its share. Ever shorter ones then
  // let the workers finish together.
  const int64_t opening = threads_ > 1 ? count * 9 / (10 * threads_) : count;
  grain = std::max<int64_t>(1, std::min(grain, count / (2 * threads_)));
  int64_t finished = 0;
  for (int64_t first = progress_.taken.load(std::memory_order_relaxed); first < end;) {
    const int64_t left = end - first;
    const int64_t fair = first - passed_ < opening * threads_ ? opening : left * 3 / (4 * threads_);
    const int64_t size = std::min(left, std::max(grain, fair));
    if (!progress_.taken.compare_exchange_weak(first, first + size, std::memory_order_relaxed)) continue;
    items(context, first - passed_, first - passed_ + size);
    finished += size;
    first = progress_.taken.load(std::memory_order_relaxed);
  }
  if (finished) progress_.done.fetch_add(finished, std::memory_order_release);
  wait_for(progress_.done, end);
  passed_ = end;
}

void run_workers(int threads, void (*phases)(const void* context, Worker& worker), const void* context) {
  Worker::Progress progress;
  const auto start = [&](int index) {
    Worker worker(progress, index, threads);
    phases(context, worker);
  };
  const Task task = [](const void* body, int64_t, int index) {
    (*static_cast<decltype(&start)>(body))(index);
  };
  run_tasks(threads, threads, task, &start);
}

void run_tasks(int threads, int64_t count, Task task, const void* context) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index, 0);
    return;
  }
  Job job{task, context, count};
  // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
  if (const OpenMpParallel parallel = openmp_parallel()) return parallel(work, &job, threads, 0);
  static Pool* const pool = new Pool;
  pool->run(job, threads - 1);
}

bool shares_openmp() { return openmp_parallel() != nullptr; }

Scratch::Scratch(size_t bytes, size_t parts)
    : stride_((bytes + kCacheLine - 1) / kCacheLine * kCacheLine),
      memory_(static_cast<char*>(operator new(stride_* parts, std::align_val_t(kCacheLine)))) {}

Scratch::~Scratch() { operator delete(memory_, std::align_val_t(kCacheLine)); }

void* Scratch::part(size_t index) const { return memory_ + index * stride_; }

}  // namespace dynquant
