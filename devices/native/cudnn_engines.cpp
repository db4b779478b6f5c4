// Which engines a convolution or attention can run on, and the workspace of each.
//
// cuDNN has a documented mode for use without a card, in which a description of one takes the place of the handle. So
// PyTorch's descriptors go to the job's own cuDNN. Where that lacks the mode, each operation has one engine that asks
// for nothing.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "state.hpp"

using namespace vgpu;

namespace {

// From cudnn_graph.h.
enum Kind { kEngine = 2, kConfig = 3, kHeuristic = 4, kCardProperties = 38 };
enum Type { kHandle = 0, kInt64 = 3, kMode = 8, kDescriptor = 15, kInt32 = 23, kChar = 24 };
enum Attribute {
  kHeuristicsMode = 200,
  kHeuristicsGraph = 201,
  kHeuristicsConfigs = 202,
  kHeuristicsCard = 204,
  kConfigsWorkspace = 303,
  kPlansConfig = 401,
  kPlansWorkspace = 402,
  kEnginesCard = 1307,
  kCardAsJson = 2702,
};

struct Cudnn {
  int (*create)(int, void**);
  int (*set)(void*, int, int, int64_t, const void*);
  int (*get)(void*, int, int, int64_t, int64_t*, void*);
  int (*finalize)(void*);
  int (*destroy)(void*);
  void* card;
};

// The keys are those that cuDNN itself writes. Its heuristics do not choose by the clock rates.
std::string card_as_json() {
  const int version = card.major * 100 + card.minor * 10, reserved = card.major >= 8 ? 1024 : 0;
  const std::pair<const char*, uint64_t> fields[] = {
      {"deviceVer", version},
      {"multiProcessorCount", card.sms},
      {"warpSize", 32},
      {"maxSharedMemoryPerBlock", 48 << 10},
      {"maxSharedMemoryPerBlockOptin", card.shared_bytes_per_sm - reserved},
      {"reservedSharedMemoryPerBlock", reserved},
      {"maxRegistersPerSM", 65536},
      {"regsPerBlock", 65536},
      {"maxCtasPerSM", card.threads_per_sm == 2048 ? 32 : version >= 890 ? 24 : 16},
      {"maxThreadsPerBlock", 1024},
      {"maxThreadsPerSM", card.threads_per_sm},
      {"totalGlobalMem", card.total_bytes},
      {"l2CacheSize", card.l2_bytes},
      {"smClockRateKHz", 1'700'000},
      {"memClockRateKHz", 5'000'000},
      {"memoryBusWidth", 384},
      {"supportCoopLaunch", 1},
      {"pciDeviceId", 0},
      {"isTccDriver", 0},
      {"cudaDeviceId", 0},
      {"driverVer", CUDART_VERSION},
  };
  std::string json = R"({"deviceName": "virtual", "maxBlockSize": [1024, 1024, 64])";
  json += R"(, "maxGridSize": [2147483647, 65535, 65535])";
  for (const auto& [key, value] : fields) json += std::string(", \"") + key + "\": " + std::to_string(value);
  return json + "}";
}

template <class Function>
bool find(void* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name)));
}

const Cudnn* open_without_a_card() {
  void* library = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
  static Cudnn cudnn;
  size_t (*version)();
  if (!library || !find(library, "cudnnGetVersion", version) || version() < 90800) return nullptr;
  find(library, "cudnnBackendCreateDescriptor", cudnn.create);
  find(library, "cudnnBackendSetAttribute", cudnn.set);
  find(library, "cudnnBackendGetAttribute", cudnn.get);
  find(library, "cudnnBackendFinalize", cudnn.finalize);
  find(library, "cudnnBackendDestroyDescriptor", cudnn.destroy);
  const std::string json = card_as_json();
  const bool failed = cudnn.create(kCardProperties, &cudnn.card) ||
                      cudnn.set(cudnn.card, kCardAsJson, kChar, json.size() + 1, json.c_str()) ||
                      cudnn.finalize(cudnn.card);
  return failed ? nullptr : &cudnn;
}

// Null where the job's cuDNN cannot answer without a card.
const Cudnn* real() {
  static const Cudnn* cudnn = open_without_a_card();
  return cudnn;
}

// A plan is never finalized, since that compiles kernels. Its engine's configuration knows the workspace.
struct Plans {
  std::recursive_mutex mutex;  // cuDNN calls these functions itself
  std::unordered_map<void*, int64_t> workspace_bytes;
  int64_t least_bytes = INT64_MAX;       // of the operation that is being planned
  std::map<int64_t, int64_t> fallbacks;  // a workspace, and the least with which its operation can run
};

Plans& plans = *new Plans;

// Among the engines that PyTorch turns to when none of those that cuDNN prefers fits.
int64_t least_workspace(void* graph) {
  const int mode = 2;  // CUDNN_HEUR_MODE_FALLBACK
  void* heuristic;
  std::array<void*, 16> configs;
  int64_t least_bytes = INT64_MAX, count = 0, bytes, found;
  real()->create(kHeuristic, &heuristic);
  for (void*& config : configs) real()->create(kConfig, &config);
  const bool failed = real()->set(heuristic, kHeuristicsCard, kDescriptor, 1, &real()->card) ||
                      real()->set(heuristic, kHeuristicsGraph, kDescriptor, 1, &graph) ||
                      real()->set(heuristic, kHeuristicsMode, kMode, 1, &mode) || real()->finalize(heuristic) ||
                      real()->get(heuristic, kHeuristicsConfigs, kDescriptor, configs.size(), &count, configs.data());
  for (int64_t index = 0; !failed && index < std::min<int64_t>(count, configs.size()); ++index) {
    if (!real()->get(configs[index], kConfigsWorkspace, kInt64, 1, &found, &bytes)) {
      least_bytes = std::min(least_bytes, bytes);
    }
  }
  for (void* config : configs) real()->destroy(config);
  real()->destroy(heuristic);
  return least_bytes;
}

int answer_for_one_engine(int type, int64_t room, int64_t* count, void* values) {
  if (count) *count = room <= 1 && (type == kInt64 || type == kInt32 || type == kDescriptor);
  if (values && room == 1 && type == kInt64) *static_cast<int64_t*>(values) = 0;
  if (values && room == 1 && type == kInt32) *static_cast<int32_t*>(values) = 0;
  return 0;
}

}  // namespace

extern "C" {

int vgpu_knows_cudnn_workspaces() { return real() != nullptr; }

// Takes one pair of `fallbacks` away. Returns 0 when none is left.
int vgpu_take_cudnn_fallback(int64_t* bytes, int64_t* least_bytes) {
  std::lock_guard lock(plans.mutex);
  if (plans.fallbacks.empty()) return 0;
  const auto pair = plans.fallbacks.extract(plans.fallbacks.begin());
  *bytes = pair.key(), *least_bytes = pair.mapped();
  return 1;
}

int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  if (!real()) return *descriptor = new_handle<void*>(), 0;
  const int status = real()->create(kind, descriptor);
  if (status || (kind != kHeuristic && kind != kEngine)) return status;
  return real()->set(*descriptor, kind == kEngine ? kEnginesCard : kHeuristicsCard, kDescriptor, 1, &real()->card);
}

int cudnnBackendSetAttribute(void* descriptor, int attribute, int type, int64_t count, const void* values) {
  if (!real() || type == kHandle) return 0;
  std::lock_guard lock(plans.mutex);
  static bool is_asking = false;  // cuDNN's own calls can come back here
  if (attribute == kHeuristicsGraph && !std::exchange(is_asking, true)) {
    plans.least_bytes = least_workspace(*static_cast<void* const*>(values));
    is_asking = false;
  }
  if (attribute != kPlansConfig) return real()->set(descriptor, attribute, type, count, values);
  void* config = *static_cast<void* const*>(values);
  int64_t& bytes = plans.workspace_bytes[descriptor];
  const int status = real()->get(config, kConfigsWorkspace, kInt64, 1, &count, &bytes);
  if (!status) plans.fallbacks[bytes] = std::max(plans.fallbacks[bytes], std::min(plans.least_bytes, bytes));
  return status;
}

int cudnnBackendGetAttribute(void* descriptor, int attribute, int type, int64_t room, int64_t* count, void* values) {
  if (!real()) return answer_for_one_engine(type, room, count, values);
  if (attribute != kPlansWorkspace) return real()->get(descriptor, attribute, type, room, count, values);
  std::lock_guard lock(plans.mutex);
  if (count) *count = 1;
  *static_cast<int64_t*>(values) = plans.workspace_bytes[descriptor];
  return 0;
}

int cudnnBackendFinalize(void* descriptor) {
  std::lock_guard lock(plans.mutex);
  return !real() || plans.workspace_bytes.count(descriptor) ? 0 : real()->finalize(descriptor);
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
  std::lock_guard lock(plans.mutex);
  plans.workspace_bytes.erase(descriptor);
  return real() ? real()->destroy(descriptor) : 0;
}

}  // extern "C"
