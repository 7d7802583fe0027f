// What the launches need to know about a device.
#include "launch.cuh"

namespace dynquant {
namespace {

__global__ void specimen_kernel() {}

struct Facts {
  std::atomic<int> architecture;
  std::atomic<int> shared_limit;
  std::atomic<int> multiprocessors;
};

Facts known[kMaxDevices];

cudaError_t learn(int device) {
  int limit, count;
  cudaFuncAttributes attributes;
  if (auto status = cudaFuncGetAttributes(&attributes, specimen_kernel)) return status;
  if (auto status = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)) {
    return status;
  }
  if (auto status = cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device)) return status;
  known[device].shared_limit = limit;
  known[device].multiprocessors = count;
  known[device].architecture = attributes.ptxVersion;
  return cudaSuccess;
}

}  // namespace

Queue::Queue(int device, void* stream)
    : device(device), previous(device), stream(static_cast<cudaStream_t>(stream)) {
  status = device < 0 || device >= kMaxDevices ? cudaErrorInvalidDevice : cudaGetDevice(&previous);
  if (status == cudaSuccess && previous != device) status = cudaSetDevice(device);
  if (status == cudaSuccess && !known[device].architecture) status = learn(device);
  if (status != cudaSuccess) return;
  architecture = known[device].architecture;
  shared_limit = known[device].shared_limit;
  multiprocessors = known[device].multiprocessors;
}

Queue::~Queue() {
  if (previous != device) cudaSetDevice(previous);
}

const char* explain(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();
  return cudaGetErrorString(status);
}

const char* probe(int32_t* facts, int device) {
  cudaDriverGetVersion(&facts[1]);
  facts[2] = CUDART_VERSION;
  const Queue queue(device, nullptr);
  facts[0] = queue.architecture;
  return explain(queue.status);
}

}  // namespace dynquant
