// CUDA graphs. A capture only has to be reported: PyTorch's allocator then keeps the graph's private pool itself.
#include <unordered_map>

#include "state.hpp"

using namespace vgpu;

namespace {

struct Capture {
  unsigned long long id;
  cudaGraph_t graph;
  cudaStream_t origin;
  uint64_t launches_before;
};

struct Captures {
  std::mutex mutex;
  unsigned long long begun = 0;
  std::unordered_map<cudaStream_t, Capture> by_stream;
  std::unordered_map<cudaEvent_t, Capture> by_event;
  std::unordered_map<cudaGraph_t, size_t> nodes;
};

Captures& captures() {
  static auto* instance = new Captures;
  return *instance;
}

std::atomic<int> under_way{0};  // spares every other job the lock

}  // namespace

namespace vgpu {

// A stream joins a capture by waiting for an event that was recorded in it.
void capture_sees(Order order, cudaStream_t stream, cudaEvent_t event) {
  if (!under_way) return;
  Captures& all = captures();
  Lock lock(all.mutex);
  if (order == Order::kRecord) {
    all.by_event.erase(event);
    if (all.by_stream.count(stream)) all.by_event[event] = all.by_stream[stream];
  } else if (all.by_event.count(event)) {
    all.by_stream.try_emplace(stream, all.by_event[event]);
  }
}

}  // namespace vgpu

template <class Map>
static void drop_capture(Map& map, unsigned long long id) {
  for (auto entry = map.begin(); entry != map.end();) entry = entry->second.id == id ? map.erase(entry) : ++entry;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || stream == cudaStreamLegacy) return fail(cudaErrorStreamCaptureUnsupported);
  Captures& all = captures();
  Lock lock(all.mutex);
  if (all.by_stream.count(stream)) return fail(cudaErrorIllegalState);
  all.by_stream[stream] = {++all.begun, new_handle<cudaGraph_t>(), stream, counters.launches};
  ++under_way;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Captures& all = captures();
  Lock lock(all.mutex);
  if (!all.by_stream.count(stream)) return fail(cudaErrorIllegalState);
  const Capture capture = all.by_stream[stream];
  if (capture.origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
  drop_capture(all.by_stream, capture.id);
  drop_capture(all.by_event, capture.id);
  --under_way;
  all.nodes[capture.graph] = counters.launches - capture.launches_before;
  *graph = capture.graph;
  return cudaSuccess;
}

static cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* dependency_count) {
  *status = cudaStreamCaptureStatusNone;
  if (!under_way) return cudaSuccess;
  Captures& all = captures();
  Lock lock(all.mutex);
  if (!all.by_stream.count(stream)) return cudaSuccess;
  *status = cudaStreamCaptureStatusActive;
  if (id) *id = all.by_stream[stream].id;
  if (graph) *graph = all.by_stream[stream].graph;
  if (dependencies) *dependencies = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  if (edges) *edges = nullptr;
  return capture_info(stream, status, id, graph, dependencies, dependency_count);
}
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* dependency_count) {
  return capture_info(stream, status, id, graph, dependencies, dependency_count);
}
#endif

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return capture_info(stream, status, nullptr, nullptr, nullptr, nullptr);
}

// Only their number is kept, by which PyTorch warns of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return static_cast<cudaError_t>(unknown("cudaGraphGetNodes"));
  Lock lock(captures().mutex);
  *count = captures().nodes[graph];
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Lock lock(captures().mutex);
  captures().nodes.erase(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  *executable = new_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  time_kernel(stream, 0, false, 0);
  return launched();
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
