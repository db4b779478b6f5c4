// Which engines a convolution or attention can run on, and the workspace of each.
//
// cuDNN has a documented mode for use without a card, in which a description of one takes the place of the handle. So
// PyTorch's descriptors go to the job's own cuDNN. Where that lacks the mode, each operation has one engine that asks
// for nothing.
#include <dlfcn.h>

#include <string>
#include <unordered_map>

#include "state.hpp"

using namespace vgpu;

namespace {

// From cudnn_graph.h.
enum Kind { kEngine = 2, kHeuristic = 4, kCardProperties = 38 };
enum Type { kHandle = 0, kInt64 = 3, kDescriptor = 15, kInt32 = 23, kChar = 24 };
enum Attribute {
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
};

Plans& plans = *new Plans;

int answer_for_one_engine(int type, int64_t room, int64_t* count, void* values) {
  if (count) *count = room <= 1 && (type == kInt64 || type == kInt32 || type == kDescriptor);
  if (values && room == 1 && type == kInt64) *static_cast<int64_t*>(values) = 0;
  if (values && room == 1 && type == kInt32) *static_cast<int32_t*>(values) = 0;
  return 0;
}

}  // namespace

extern "C" {

int vgpu_knows_cudnn_workspaces() { return real() != nullptr; }

int cudnnBackendCreateDescriptor(int kind, void** descriptor) {
  if (!real()) return *descriptor = new_handle<void*>(), 0;
  const int status = real()->create(kind, descriptor);
  if (status || (kind != kHeuristic && kind != kEngine)) return status;
  return real()->set(*descriptor, kind == kEngine ? kEnginesCard : kHeuristicsCard, kDescriptor, 1, &real()->card);
}

int cudnnBackendSetAttribute(void* descriptor, int attribute, int type, int64_t count, const void* values) {
  if (!real() || type == kHandle) return 0;
  if (attribute != kPlansConfig) return real()->set(descriptor, attribute, type, count, values);
  std::lock_guard lock(plans.mutex);
  void* config = *static_cast<void* const*>(values);
  return real()->get(config, kConfigsWorkspace, kInt64, 1, &count, &plans.workspace_bytes[descriptor]);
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
