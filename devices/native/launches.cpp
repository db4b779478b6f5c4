// Kernel launches and cuBLAS calls: counted, and otherwise nothing.
#include <cstring>

#include "state.hpp"

using namespace vgpu;

#define EACH_TYPE(what, stem) what(cublasS##stem) what(cublasD##stem) what(cublasC##stem) what(cublasZ##stem)

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return launched(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launched(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

// What nvcc emits for <<<...>>>, declared in crt/device_functions.h and crt/host_runtime.h.
LAUNCH(__cudaLaunchKernel)
ACCEPT(__cudaPushCallConfiguration)
ACCEPT(__cudaPopCallConfiguration)
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  std::memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = card.major * 10 + card.minor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

int cublasCreate_v2(void** handle) {
  *handle = new_handle<void*>();
  return 0;
}
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

ACCEPT(cublasDestroy_v2)
ACCEPT(cublasLtDestroy)
ACCEPT(cublasSetMathMode)
ACCEPT(cublasSetPointerMode_v2)
ACCEPT(cublasSetSmCountTarget)
ACCEPT(cublasSetStream_v2)
ACCEPT(cublasSetWorkspace_v2)

LAUNCH(cublasLtMatmul)
LAUNCH(cublasGemmEx)
LAUNCH(cublasSgemmEx)
LAUNCH(cublasGemmStridedBatchedEx)
LAUNCH(cublasDotEx)
LAUNCH(cublasSdot_v2)
LAUNCH(cublasDdot_v2)
LAUNCH(cublasCdotc_v2)
LAUNCH(cublasCdotu_v2)
LAUNCH(cublasZdotc_v2)
LAUNCH(cublasZdotu_v2)
EACH_TYPE(LAUNCH, gemm_v2)
EACH_TYPE(LAUNCH, gemv_v2)
EACH_TYPE(LAUNCH, gemmStridedBatched)
EACH_TYPE(LAUNCH, gelsBatched)
EACH_TYPE(LAUNCH, geqrfBatched)
EACH_TYPE(LAUNCH, getrfBatched)
EACH_TYPE(LAUNCH, getrsBatched)
EACH_TYPE(LAUNCH, trsm_v2)
EACH_TYPE(LAUNCH, trsmBatched)

}  // extern "C"
