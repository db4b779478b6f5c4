// Stands in for NCCL, so that PyTorch's own ProcessGroupNCCL runs as one rank of many. A collective is a launch that
// moves nothing; probe/values/collectives.py gives its results their values. The signatures are those of nccl.h, with the
// trailing arguments left out where none is read. The real library still gives its version and its error texts.
#include "state.hpp"

using namespace vgpu;

namespace {

constexpr int kSuccess = 0, kCudaError = 1, kInvalidUsage = 5;
constexpr int kNoColor = -1;
constexpr int kFirstCustomReduction = 5;

struct UniqueId {
  char bytes[128];
};

struct Communicator {
  int rank;
  int size;  // 0 after a split: only the other ranks' calls would tell it
};

thread_local int announced_size = 1;

int destroy(Communicator* communicator) {
  delete communicator;
  return kSuccess;
}

}  // namespace

#define REFUSE(call) int call() { return report_unknown(#call), kInvalidUsage; }
#define FIVE void*, void*, void*, void*, void*
#define SIX FIVE, void*
#define SEVEN SIX, void*
#define COLLECTIVE(call, before) int call(before, cudaStream_t stream) { return time_collective(stream), launched(); }

extern "C" {

// The size of the group that this thread splits off next, or whose collective it issues.
void vgpu_announce_group(int size) { announced_size = size; }

int ncclGetUniqueId(UniqueId* id) { return answer(id, UniqueId{}); }
int ncclCommInitRank(Communicator** out, int size, UniqueId, int rank) { return answer(out, new Communicator{rank, size}); }
int ncclCommInitRankScalable(Communicator** out, int size, int rank) { return answer(out, new Communicator{rank, size}); }

int ncclCommInitRankConfig(Communicator** out, int size, UniqueId id, int rank) {
  return ncclCommInitRank(out, size, id, rank);
}

// For several cards in one process, as under DataParallel.
int ncclCommInitAll(Communicator** out, int size) {
  for (int rank = 0; rank < size; ++rank) out[rank] = new Communicator{rank, size};
  return kSuccess;
}

// PyTorch's key is the rank in the new group.
int ncclCommSplit(Communicator*, int color, int key, Communicator** out) {
  return answer(out, color == kNoColor ? nullptr : new Communicator{key, 0});
}

int ncclCommDestroy(Communicator* communicator) { return destroy(communicator); }
int ncclCommAbort(Communicator* communicator) { return destroy(communicator); }
int ncclCommCount(Communicator* of, int* size) { return answer(size, of->size ? of->size : announced_size); }
int ncclCommUserRank(Communicator* of, int* rank) { return answer(rank, of->rank); }
int ncclCommCuDevice(Communicator*, int* device) { return cudaGetDevice(device); }
int ncclCommGetAsyncError(Communicator*, int* error) { return answer(error, kSuccess); }
int ncclRedOpCreatePreMulSum(int* reduction) { return answer(reduction, kFirstCustomReduction); }
int ncclCommRegister(Communicator*, void*, size_t, void** handle) { return answer(handle, new_handle<void*>()); }
int ncclMemAlloc(void** pointer, size_t bytes) { return cudaMalloc(pointer, bytes) ? kCudaError : kSuccess; }
int ncclMemFree(void* pointer) { return cudaFree(pointer) ? kCudaError : kSuccess; }

ACCEPT(ncclGroupStart) ACCEPT(ncclGroupEnd) ACCEPT(ncclCommFinalize) ACCEPT(ncclCommDeregister) ACCEPT(ncclRedOpDestroy)
ACCEPT(ncclSetEncryption)

// Only the stream is read. It comes after this many arguments, which are all pointers or whole numbers.
COLLECTIVE(ncclAllGather, FIVE) COLLECTIVE(ncclAlltoAll, FIVE) COLLECTIVE(ncclBcast, FIVE)
COLLECTIVE(ncclSend, FIVE) COLLECTIVE(ncclRecv, FIVE)
COLLECTIVE(ncclAllReduce, SIX) COLLECTIVE(ncclReduceScatter, SIX) COLLECTIVE(ncclBroadcast, SIX)
COLLECTIVE(ncclGather, SIX) COLLECTIVE(ncclScatter, SIX) COLLECTIVE(ncclReduce, SEVEN)
COLLECTIVE(ncclAllGatherConfig, FIVE) COLLECTIVE(ncclAlltoAllConfig, FIVE)
COLLECTIVE(ncclAllReduceConfig, SIX) COLLECTIVE(ncclReduceScatterConfig, SIX) COLLECTIVE(ncclBroadcastConfig, SIX)
COLLECTIVE(ncclGatherConfig, SIX) COLLECTIVE(ncclScatterConfig, SIX) COLLECTIVE(ncclReduceConfig, SEVEN)

// Groups that change their size, and memory that peers reach directly.
REFUSE(ncclCommRevoke) REFUSE(ncclCommShrink) REFUSE(ncclCommGrow) REFUSE(ncclCommGetUniqueId)
REFUSE(ncclCommSuspend) REFUSE(ncclCommResume) REFUSE(ncclCommMemStats) REFUSE(ncclGroupSimulateEnd)
REFUSE(ncclCommWindowRegister) REFUSE(ncclCommWindowDeregister) REFUSE(ncclWinGetUserPtr)
REFUSE(ncclPutSignal) REFUSE(ncclSignal) REFUSE(ncclWaitSignal)
REFUSE(ncclDevCommCreate) REFUSE(ncclDevCommDestroy) REFUSE(ncclCommQueryProperties)
REFUSE(ncclGetPeerDevicePointer) REFUSE(ncclGetLsaMultimemDevicePointer)
REFUSE(ncclGetPeerDeviceLeInfo) REFUSE(ncclGetMultimemDeviceLeInfo)

}  // extern "C"
