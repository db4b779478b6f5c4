// The few driver calls that PyTorch makes beside the memory ones: contexts, and kernels compiled at run time.
#include <dlfcn.h>

#include <cstring>

#include "state.hpp"

using namespace vgpu;

constexpr uintptr_t kFirstContext = 0x10;
static const char* const kRefused = "refused by alloclab's virtual GPU";

static CUcontext context_of(int index) { return reinterpret_cast<CUcontext>(kFirstContext + index); }

extern "C" {

// Finds this library's own definition. An undeclared name is reported, and not found.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static void* self = loaded_library("libcuda.so.1");
  *function = dlsym(self, name);
  if (!*function) report_unknown(name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, result);
}
#endif

// cuDNN looks the whole driver up as it loads, and does without what it is not given.
CUresult cuGetProcAddress(const char*, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult* result) {
  *function = nullptr;
  if (result) *result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_ERROR_NOT_SUPPORTED;
}

// NVRTC looks for the driver's private calls, and does without them. For anything else they are a gap.
CUresult cuGetExportTable(const void**, const CUuuid*) {
  Dl_info caller;
  if (!dladdr(__builtin_return_address(0), &caller) || !std::strstr(caller.dli_fname, "libnvrtc")) {
    report_unknown("cuGetExportTable");
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer<CUresult>(text, kRefused); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current_card()); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, context_of(current_card())); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice on) { return answer<CUresult>(context, context_of(on)); }

CUresult cuCtxSetCurrent(CUcontext context) {
  make_current(context ? static_cast<int>(reinterpret_cast<uintptr_t>(context) - kFirstContext) : 0);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer<CUresult>(active, has_context(device));
}

// The driver and the runtime number their attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device) ? CUDA_ERROR_INVALID_DEVICE
                                                                                       : CUDA_SUCCESS;
}

// PyTorch asks for the driver's log around failures; there is none.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  return handle ? answer<CUresult>(handle, new_handle<CUlogsCallbackHandle>()) : CUDA_SUCCESS;
}
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* out, const void*) { return answer<CUresult>(out, new_handle<CUmodule>()); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return answer<CUresult>(function, new_handle<CUfunction>());
}

// Hopper's matrix kernels are given a description of each tensor, which nothing here reads.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return answer<CUresult>(map, CUtensorMap{});
}

CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**, void**) {
  cudaLaunchKernel(nullptr, dim3(grid_x, grid_y, grid_z), dim3(block_x, block_y, block_z), nullptr, 0, stream);
  return CUDA_SUCCESS;
}

}  // extern "C"
