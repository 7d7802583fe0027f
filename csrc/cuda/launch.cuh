// Launching a kernel on the right device, overlapped with the end of the kernel before it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "api.h"

namespace dynquant {

using bfloat16 = __nv_bfloat16;

constexpr int kMaxDevices = 128;  // torch numbers devices with a signed byte
constexpr unsigned kAllLanes = 0xffffffff;

template <typename A, typename B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Makes a device current for its own lifetime.
struct Queue {
  Queue(int device, void* stream);
  Queue(const Queue&) = delete;
  ~Queue();

  int device;
  int previous;
  cudaStream_t stream;
  cudaError_t status;
  int architecture = 0;  // of the code that runs, which is older than the device when it comes from PTX
  int shared_limit = 0;
  int multiprocessors = 1;
};

// The message for a failure, which is then forgotten; null for success.
const char* explain(cudaError_t status);

// Every kernel launched here must call `await_inputs` before it reads or writes memory.
template <auto kKernel, typename... Args>
const char* launch(const Queue& queue, dim3 grid, dim3 block, int shared, const Args&... args) {
  if (queue.status != cudaSuccess) return explain(queue.status);
  static std::atomic<bool> raised[kMaxDevices];
  if (shared > 48 * 1024 && !raised[queue.device]) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = explain(cudaFuncSetAttribute(kKernel, limit, queue.shared_limit))) return error;
    raised[queue.device] = true;
  }
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,         block,    size_t(shared),
                                  queue.stream, &overlap, queue.architecture >= 90};
  return explain(cudaLaunchKernelEx(&config, kKernel, args...));
}

// Waits for the previous kernel's writes, then lets the next kernel start and wait in its turn.
// Loads must not be marked read-only (`__ldg`, `__restrict__`): the compiler may move those above the wait.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Allowed before `await_inputs`: L2 is coherent, so it does no harm if the bytes are still being written.
__device__ __forceinline__ void prefetch(const void* start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const size_t address = __cvta_generic_to_global(start);
  const uint32_t size = (min(bytes, 1u << 20) + uint32_t(address) % 16) & ~15u;
  if (size)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address & ~size_t(15)), "r"(size));
#endif
}

// Calls `function` with the width as a constant.
#pragma nv_exec_check_disable
template <typename Function>
__host__ __device__ __forceinline__ auto with_bits(int bits, Function function) {
  switch (bits) {
    case 2:
      return function(std::integral_constant<int, 2>{});
    case 3:
      return function(std::integral_constant<int, 3>{});
    case 4:
      return function(std::integral_constant<int, 4>{});
    case 5:
      return function(std::integral_constant<int, 5>{});
    case 6:
      return function(std::integral_constant<int, 6>{});
    default:
      return function(std::integral_constant<int, 8>{});
  }
}

// Calls `function` with a value of the type.
template <typename Function>
const char* with_dtype(Dtype dtype, Function function) {
  if (dtype == Dtype::kFloat32) return function(float{});
  return dtype == Dtype::kFloat16 ? function(half{}) : function(bfloat16{});
}

}  // namespace dynquant
