// Stands in for NVML, which PyTorch asks for the card count and, on OOM, for other processes on the card, and which
// vLLM asks what the card is. Without it, a machine with a real driver would be asked about a card that it does not have.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>

// From the virtual GPU, which is loaded first.
extern "C" {
int vgpu_cards();
int vgpu_number_of(int index);
int cuDriverGetVersion(int* version);
const char* vgpu_name();
void vgpu_memory(int index, size_t* free, size_t* total);
int cudaDeviceGetAttribute(int* value, int attribute, int device);
}

namespace {

constexpr int kSuccess = 0, kInvalidArgument = 2, kNotSupported = 3, kNotFound = 6, kInsufficientSize = 7;
constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;  // of cudaDeviceAttr

using Handle = uintptr_t;  // a card's number in the machine, plus one

struct Memory {
  unsigned long long total, free, used;
};

struct MemoryV2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};

struct Uuid {
  char text[48];
  explicit Uuid(Handle card) { std::snprintf(text, sizeof text, "GPU-00000000-0000-0000-0000-%012x", unsigned(card)); }
};

// NVML knows nothing of CUDA_VISIBLE_DEVICES: the machine has at least the cards that it names.
int cards_in_machine() {
  int count = vgpu_cards();
  for (int index = 0; index < vgpu_cards(); ++index) count = std::max(count, vgpu_number_of(index) + 1);
  return count;
}

// -1 for a card that the process does not see.
int index_of(Handle card) {
  for (int index = 0; index < vgpu_cards(); ++index) {
    if (Handle(vgpu_number_of(index) + 1) == card) return index;
  }
  return -1;
}

template <class T, class V>
int answer(T* out, V value) {
  *out = value;
  return kSuccess;
}

int answer_text(char* out, unsigned room, const char* text) {
  return std::snprintf(out, room, "%s", text) < static_cast<int>(room) ? kSuccess : kInsufficientSize;
}

}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }
const char* nvmlErrorString(int) { return "refused by alloclab's virtual GPU"; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, cards_in_machine()); }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, Handle* card) { return answer(card, 1); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* card) {
  return index < static_cast<unsigned>(cards_in_machine()) ? answer(card, index + 1) : kInvalidArgument;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* card) {
  for (int index = 0; index < cards_in_machine(); ++index) {
    if (std::strcmp(uuid, Uuid(index + 1).text) == 0) return answer(card, index + 1);
  }
  return kNotFound;
}

int nvmlDeviceGetIndex(Handle card, unsigned* index) { return answer(index, card - 1); }
int nvmlDeviceGetName(Handle, char* name, unsigned room) { return answer_text(name, room, vgpu_name()); }
int nvmlDeviceGetUUID(Handle card, char* uuid, unsigned room) { return answer_text(uuid, room, Uuid(card).text); }

int nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  cudaDeviceGetAttribute(major, kCapabilityMajor, 0);
  cudaDeviceGetAttribute(minor, kCapabilityMinor, 0);
  return kSuccess;
}

int nvmlDeviceGetMemoryInfo(Handle card, Memory* memory) {
  size_t free, total;
  vgpu_memory(index_of(card), &free, &total);
  return answer(memory, Memory{total, free, total - free});
}

int nvmlDeviceGetMemoryInfo_v2(Handle card, MemoryV2* memory) {
  Memory plain;
  nvmlDeviceGetMemoryInfo(card, &plain);
  return answer(memory, MemoryV2{memory->version, plain.total, 0, plain.free, plain.used});
}

int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count, void*) { return answer(count, 0); }

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }

}  // extern "C"
