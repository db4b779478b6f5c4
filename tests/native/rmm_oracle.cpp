// RMM's own pool, from the headers of librmm 26.4, as a backend pair on the virtual GPU.
#include <memory>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

// librmm.so would answer these from a CUDA runtime of its own, which cannot see the virtual GPU.
namespace rmm {
cuda_device_id get_current_cuda_device() { return cuda_device_id{0}; }
int get_num_cuda_devices() { return 1; }
}  // namespace rmm

using Upstream = rmm::mr::cuda_memory_resource;
using Pool = rmm::mr::pool_memory_resource<Upstream>;
static Upstream upstream;
static Pool* pool = nullptr;

extern "C" {

void oracle_open(size_t initial_bytes, size_t maximum_bytes) { pool = new Pool(&upstream, initial_bytes, maximum_bytes); }
void oracle_close() { delete pool; }
size_t oracle_pool_size() { return pool->pool_size(); }

// Throws when full, as the function of this name in RMM's torch plug-in does.
void* allocate(size_t bytes, int, cudaStream_t stream) { return pool->allocate(rmm::cuda_stream_view{stream}, bytes); }

void deallocate(void* pointer, size_t bytes, int, cudaStream_t stream) {
  pool->deallocate(rmm::cuda_stream_view{stream}, pointer, bytes);
}
}
