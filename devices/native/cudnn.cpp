// cuDNN's calls that need a card: they do nothing, and batch norm asks for no workspace. See cudnn_engines.cpp too.
#include "state.hpp"

using namespace vgpu;

extern "C" {

CREATE(cudnnCreate)
int cudnnGetStream(void*, void** stream) { return answer(stream, nullptr); }

using P = void*;
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t* bytes) { return answer(bytes, 0); }

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P, size_t* bytes) {
  return answer(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P, size_t* bytes) {
  return answer(bytes, 0);
}

ACCEPT(cudnnDestroy)
ACCEPT(cudnnSetStream)
LAUNCH(cudnnBackendExecute)
LAUNCH(cudnnBatchNormalizationForwardInference)
LAUNCH(cudnnBatchNormalizationForwardTrainingEx)
LAUNCH(cudnnBatchNormalizationBackwardEx)
LAUNCH(cudnnSpatialTfGridGeneratorForward)
LAUNCH(cudnnSpatialTfGridGeneratorBackward)
LAUNCH(cudnnSpatialTfSamplerForward)
LAUNCH(cudnnSpatialTfSamplerBackward)

// These would hand the made-up handle to the real library.
#define REFUSE(call) \
  int call() { return unknown(#call), 3000; }  // CUDNN_STATUS_NOT_SUPPORTED
REFUSE(cudnnDropoutGetStatesSize)
REFUSE(cudnnSetDropoutDescriptor)
REFUSE(cudnnGetRNNWeightSpaceSize)
REFUSE(cudnnGetCTCLossWorkspaceSize)
REFUSE(cudnnGetCTCLossWorkspaceSize_v8)

}  // extern "C"
