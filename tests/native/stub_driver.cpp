// A small CUDA for stress.cpp, on a host with several cards. It ends the program at a call that goes to any card but
// the fourth, or that would spoil a capture. Now and then it runs out of memory, as a card that others share does.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

namespace {

constexpr int kCard = 3, kOutOfMemory = 2, kNotReady = 600;
constexpr size_t kMostAddresses = size_t{1} << 30;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

thread_local uintptr_t context = 0;  // none, or 1 more than the current card
std::map<char*, int> file_mapped_at;
unsigned chances = 0;
void* capturing = nullptr;

int require(bool holds) {
  if (!holds || context != kCard + 1) std::abort();
  return 0;
}

bool is_captured(void* stream) { return capturing && stream == capturing; }
bool is_unlucky() { return ++chances % 23 == 0; }

}  // namespace

extern "C" {

bool stub_shares_pages = true;
long stub_pages_held = 0, stub_views_made = 0, stub_views_held = 0;

void stub_set_capturing(void* stream) { capturing = stream; }

int cudaGetDevice(int* device) { return *device = context ? context - 1 : 0, 0; }
int cudaSetDevice(int device) { return context = device + 1, 0; }
int cuCtxGetCurrent(uintptr_t* current) { return *current = context, 0; }
int cuCtxSetCurrent(uintptr_t current) { return context = current, 0; }
int cudaGetLastError() { return 0; }

int cudaMalloc(void** pointer, size_t bytes) { return require((*pointer = std::malloc(bytes))); }
int cudaFree(void* pointer) { return std::free(pointer), require(true); }
int cudaEventCreateWithFlags(int** event, unsigned) { return require((*event = new int(0))); }
int cudaEventDestroy(int* event) { return delete event, 0; }
int cudaEventRecord(int* event, void* stream) { return *event = 3, require(!stream || !is_captured(stream)); }
int cudaEventQuery(int* event) { return --*event > 0 ? kNotReady : 0; }  // done at the third look
int cudaEventSynchronize(int* event) { return *event = 0; }
int cudaStreamWaitEvent(void*, int* event, unsigned) { return require(*event <= 3); }
int cudaDeviceSynchronize() { return require(!is_captured(capturing)); }
int cudaStreamSynchronize(void* stream) { return require(!is_captured(stream)); }
int cudaStreamCreateWithPriority(uintptr_t* stream, unsigned, int) { return *stream = 8, require(true); }
int cudaThreadExchangeStreamCaptureMode(int*) { return 0; }
int cudaStreamIsCapturing(void* stream, int* status) { return *status = is_captured(stream), 0; }

int cuMemGetAllocationGranularity(size_t* bytes, const int*, int) { return *bytes = 64 << 10, 0; }

int cuMemAddressReserve(void** start, size_t bytes, size_t, void*, uint64_t) {
  if (bytes > kMostAddresses) return kOutOfMemory;
  ++stub_views_made, ++stub_views_held;
  return require((*start = mmap(nullptr, bytes, PROT_NONE, kReserved, -1, 0)) != MAP_FAILED);
}

int cuMemAddressFree(char* start, size_t bytes) {
  --stub_views_held;
  return require(file_mapped_at.lower_bound(start) == file_mapped_at.lower_bound(start + bytes) &&
                 munmap(start, bytes) == 0);
}

int cuMemCreate(uint64_t* file, size_t bytes, const int* properties, uint64_t) {
  if (is_unlucky()) return kOutOfMemory;
  ++stub_pages_held;
  *file = memfd_create("page", 0);
  return require(properties[3] == kCard && ftruncate(*file, bytes) == 0);
}

int cuMemRelease(uint64_t file) { return --stub_pages_held, require(close(file) == 0); }

int cuMemMap(char* at, size_t bytes, size_t, uint64_t file, uint64_t) {
  if (is_unlucky()) return kOutOfMemory;
  return require(file_mapped_at.emplace(at, file).second &&
                 mmap(at, bytes, PROT_NONE, (stub_shares_pages ? MAP_SHARED : MAP_PRIVATE) | MAP_FIXED, file, 0) == at);
}

int cuMemSetAccess(char* at, size_t bytes, const int* access, size_t) {
  if (is_unlucky()) return kOutOfMemory;
  return require(access[1] == kCard && mprotect(at, bytes, PROT_READ | PROT_WRITE) == 0);
}

int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { return std::memcpy(to, from, bytes), require(true); }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) { return std::memcpy(to, from, bytes), require(true); }

int cuMemUnmap(char* at, size_t bytes) {
  return require(file_mapped_at.erase(at) && mmap(at, bytes, PROT_NONE, kReserved | MAP_FIXED, -1, 0) == at);
}

}  // extern "C"
