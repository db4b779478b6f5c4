// cuBLAS: calls are counted and their work is timed; nothing is computed.
#include <dlfcn.h>
#include <library_types.h>

#include "state.hpp"

using namespace vgpu;

namespace {

using P = const void*;
thread_local cudaStream_t stream = nullptr;  // PyTorch sets it before every call

int multiply(cudaStream_t on, double m, double n, double k, int type, double batch = 1) {
  const bool half = type == CUDA_R_16F || type == CUDA_R_16BF;
  time_kernel(on, 2 * m * n * k * batch, half, (m * k + k * n + m * n) * batch * (half ? 2 : 4));
  return launched();
}

// Layouts belong to the real library, which keeps them on the host.
template <class T>
T layout_attribute(P layout, int attribute) {
  using Get = int (*)(P, int, void*, size_t, size_t*);
  static const auto get = reinterpret_cast<Get>(dlsym(RTLD_DEFAULT, "cublasLtMatrixLayoutGetAttribute"));
  T value = 1;
  size_t written;
  if (get) get(layout, attribute, &value, sizeof value, &written);
  return value;
}

}  // namespace

#define EACH_TYPE(what, stem) what(cublasS##stem) what(cublasD##stem) what(cublasC##stem) what(cublasZ##stem)
#define BUT_FLOAT(what, stem) what(cublasD##stem) what(cublasC##stem) what(cublasZ##stem)

extern "C" {

int cublasSetStream_v2(P, cudaStream_t next) {
  stream = next;
  return 0;
}

int cublasSgemm_v2(P, int, int, int m, int n, int k) { return multiply(stream, m, n, k, CUDA_R_32F); }
int cublasGemmEx(P, int, int, int m, int n, int k, P, P, int type) { return multiply(stream, m, n, k, type); }
int cublasSgemmEx(P, int, int, int m, int n, int k, P, P, int type) { return multiply(stream, m, n, k, type); }

int cublasSgemmStridedBatched(P, int, int, int m, int n, int k, P, P, int, long, P, int, long, P, P, int, long, int batch) {
  return multiply(stream, m, n, k, CUDA_R_32F, batch);
}

int cublasGemmStridedBatchedEx(P, int, int, int m, int n, int k, P, P, int type, int, long, P, int, int, long, P, P, int,
                               int, long, int batch) {
  return multiply(stream, m, n, k, type, batch);
}

int cublasLtMatmul(P, P, P, P, P a, P, P, P, P, P, P, P d, P, P, size_t, cudaStream_t on) {
  if (!timing) return launched();
  enum { kType = 0, kRows = 2, kColumns = 3, kBatch = 5 };
  const auto size = [](P layout, int side) { return static_cast<double>(layout_attribute<uint64_t>(layout, side)); };
  return multiply(on, size(d, kRows), size(d, kColumns), size(a, kRows) * size(a, kColumns) / size(d, kRows),
                  layout_attribute<int32_t>(a, kType), layout_attribute<int32_t>(d, kBatch));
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
ACCEPT(cublasSetWorkspace_v2)

LAUNCH(cublasDotEx)
LAUNCH(cublasSdot_v2)
LAUNCH(cublasDdot_v2)
LAUNCH(cublasCdotc_v2)
LAUNCH(cublasCdotu_v2)
LAUNCH(cublasZdotc_v2)
LAUNCH(cublasZdotu_v2)
BUT_FLOAT(LAUNCH, gemm_v2)
EACH_TYPE(LAUNCH, gemv_v2)
BUT_FLOAT(LAUNCH, gemmStridedBatched)
EACH_TYPE(LAUNCH, gelsBatched)
EACH_TYPE(LAUNCH, geqrfBatched)
EACH_TYPE(LAUNCH, getrfBatched)
EACH_TYPE(LAUNCH, getrsBatched)
EACH_TYPE(LAUNCH, trsm_v2)
EACH_TYPE(LAUNCH, trsmBatched)

}  // extern "C"
