// The few driver calls that PyTorch makes beside the memory ones: contexts, and kernels compiled at run time.
#include <dlfcn.h>

#include "state.hpp"

using namespace vgpu;

template <class T, class V>
static CUresult answer(T* out, V value) {
  *out = value;
  return CUDA_SUCCESS;
}

static const auto kContext = reinterpret_cast<CUcontext>(0x10);

extern "C" {

// Finds this library's own definition. Undeclared names are not found.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "refused by alloclab's virtual GPU"); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, kContext); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, kContext); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

// The driver and the runtime number their attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device) ? CUDA_ERROR_INVALID_DEVICE
                                                                                       : CUDA_SUCCESS;
}

// PyTorch asks for the driver's log around failures; there is none.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  return handle ? answer(handle, new_handle<CUlogsCallbackHandle>()) : CUDA_SUCCESS;
}
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle<CUmodule>()); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return answer(function, new_handle<CUfunction>());
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**) {
  ++counters.launches;
  return CUDA_SUCCESS;
}

}  // extern "C"
