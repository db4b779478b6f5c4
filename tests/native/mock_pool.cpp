// Just enough of the driver's memory pool for PyTorch's cudaMallocAsync backend to run over the virtual GPU.
#include <cstddef>
#include <cstdint>
#include <map>

static auto& sizes = *new std::map<void*, uint64_t>;
static uint64_t used = 0, peak = 0;

extern "C" {
int cudaMalloc(void**, size_t);
int cudaFree(void*);

int cudaMallocAsync(void** pointer, size_t bytes, void*) {
  if (const int error = cudaMalloc(pointer, bytes)) return error;
  if ((used += sizes[*pointer] = bytes) > peak) peak = used;
  return 0;
}
int cudaFreeAsync(void* pointer, void*) { return used -= sizes[pointer], cudaFree(pointer); }
int cudaDeviceGetDefaultMemPool(void** pool, int) { return *pool = &used, 0; }
int cudaMemPoolTrimTo(void*, size_t) { return 0; }
int cudaMemPoolSetAttribute(void*, int attribute, void*) { return peak = attribute == 8 ? used : peak, 0; }
int cudaMemPoolGetAttribute(void*, int attribute, uint64_t* value) { return *value = attribute % 2 ? used : peak, 0; }
int cudaDeviceGetGraphMemAttribute(int, int, uint64_t* value) { return *value = 0; }
int cudaDeviceSetGraphMemAttribute(int, int, void*) { return 0; }
}
