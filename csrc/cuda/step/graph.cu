// Graphs are captured here and not by torch, whose capture stops other threads from drawing random numbers.
#include "launch.cuh"
#include "step/api.h"

namespace dynquant::step {

const char* begin_graph(int device, void* stream) {
  const Queue queue(device, stream);
  // Relaxed, so that torch's allocator may ask for memory meanwhile.
  return explain(queue.status ? queue.status
                              : cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeRelaxed));
}

const char* end_graph(void** graph, int device, void* stream) {
  const Queue queue(device, stream);
  cudaGraph_t captured;
  if (auto error = explain(cudaStreamEndCapture(queue.stream, &captured))) return error;
  const cudaError_t status = cudaGraphInstantiate(reinterpret_cast<cudaGraphExec_t*>(graph), captured, 0);
  cudaGraphDestroy(captured);
  return explain(status);
}

const char* replay_graph(void* graph, int device, void* stream) {
  const Queue queue(device, stream);
  return explain(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), queue.stream));
}

const char* free_graph(void* graph, int device) {
  const Queue queue(device, nullptr);
  return explain(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)));
}

}  // namespace dynquant::step
