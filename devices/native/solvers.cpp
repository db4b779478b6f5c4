// cuFFT, cuSOLVER and cuSPARSE: calls are counted, and nothing is computed. Only a card can tell their workspaces.
#include <cstdarg>

#include "state.hpp"

using namespace vgpu;

namespace {

// The least that PyTorch accepts, and takes a pointer to.
constexpr int kWorkspace = 1;

// Writes a size to `count` pointers, from this place on among the arguments after the handle. All are integers or
// pointers.
template <class Size>
void answer_at(int place, int count, va_list arguments) {
  for (int skipped = 1; skipped < place; ++skipped) va_arg(arguments, void*);
  while (count--) *va_arg(arguments, Size*) = kWorkspace;
}

}  // namespace

#define SIZES(call, Size, place, count)       \
  int call(void* handle, ...) {               \
    va_list arguments;                        \
    va_start(arguments, handle);              \
    answer_at<Size>(place, count, arguments); \
    va_end(arguments);                        \
    return 0;                                 \
  }
#define SIZE(call, Size, place) SIZES(call, Size, place, 1)

#define DENSE(name, place) LAUNCH(cusolverDn##name) SIZE(cusolverDn##name##_bufferSize, int, place)
#define DENSE_REAL(name, place) DENSE(S##name, place) DENSE(D##name, place)
#define DENSE_COMPLEX(name, place) DENSE(C##name, place) DENSE(Z##name, place)
#define DENSE_ALL(name, place) DENSE_REAL(name, place) DENSE_COMPLEX(name, place)
// These ask for a size on the card, and after it for one on the host.
#define DENSE_64(name, place) LAUNCH(cusolverDnX##name) SIZES(cusolverDnX##name##_bufferSize, size_t, place, 2)
#define LAUNCH_ALL(prefix, name) \
  LAUNCH(prefix##S##name) LAUNCH(prefix##D##name) LAUNCH(prefix##C##name) LAUNCH(prefix##Z##name)
#define SPARSE_SIZE_ALL(name, Size, place) \
  SIZE(cusparseS##name, Size, place)       \
  SIZE(cusparseD##name, Size, place) SIZE(cusparseC##name, Size, place) SIZE(cusparseZ##name, Size, place)

extern "C" {

int cufftCreate(int* plan) { return *plan = 1, 0; }
SIZE(cufftXtMakePlanMany, size_t, 12)
ACCEPT(cufftDestroy)
ACCEPT(cufftSetAutoAllocation)
ACCEPT(cufftSetStream)
ACCEPT(cufftSetWorkArea)
LAUNCH(cufftXtExec)

CREATE(cusolverDnCreate)
CREATE(cusolverDnCreateGesvdjInfo)
CREATE(cusolverDnCreateParams)
CREATE(cusolverDnCreateSyevjInfo)
ACCEPT(cusolverDnDestroy)
ACCEPT(cusolverDnDestroyGesvdjInfo)
ACCEPT(cusolverDnDestroyParams)
ACCEPT(cusolverDnDestroySyevjInfo)
ACCEPT(cusolverDnSetStream)
ACCEPT(cusolverDnXgesvdjSetMaxSweeps)
ACCEPT(cusolverDnXgesvdjSetSortEig)
ACCEPT(cusolverDnXgesvdjSetTolerance)
ACCEPT(cusolverDnXsyevjSetSortEig)
DENSE_ALL(geqrf, 5)
DENSE_ALL(gesvd, 3)
DENSE_ALL(gesvdaStridedBatched, 16)
DENSE_ALL(gesvdj, 12)
DENSE_ALL(gesvdjBatched, 11)
DENSE_ALL(getrf, 5)
DENSE_ALL(potrf, 5)
DENSE_ALL(sytrf, 4)
DENSE_REAL(orgqr, 7)
DENSE_REAL(ormqr, 11)
DENSE_REAL(syevd, 7)
DENSE_REAL(syevj, 7)
DENSE_REAL(syevjBatched, 7)
DENSE_COMPLEX(heevd, 7)
DENSE_COMPLEX(heevj, 7)
DENSE_COMPLEX(heevjBatched, 7)
DENSE_COMPLEX(ungqr, 7)
DENSE_COMPLEX(unmqr, 11)
DENSE_64(geev, 17)
DENSE_64(geqrf, 10)
DENSE_64(potrf, 8)
DENSE_64(syevBatched, 11)
DENSE_64(syevd, 11)
DENSE_64(sytrs, 11)
LAUNCH(cusolverDnXpotrs)
LAUNCH_ALL(cusolverDn, getrs)
LAUNCH_ALL(cusolverDn, potrfBatched)
LAUNCH_ALL(cusolverDn, potrs)
LAUNCH_ALL(cusolverDn, potrsBatched)

// cuSPARSE's descriptors live on the host, and are left to the real library. Its sums and products of two sparse
// matrices are missing: their sizes depend on values.
CREATE(cusparseCreate)
ACCEPT(cusparseDestroy)
ACCEPT(cusparseSetPointerMode)
ACCEPT(cusparseSetStream)
ACCEPT(cusparseXbsrsm2_zeroPivot)
ACCEPT(cusparseXbsrsv2_zeroPivot)
LAUNCH(cusparseCreateIdentityPermutation)
LAUNCH(cusparseSDDMM)
LAUNCH(cusparseSDDMM_preprocess)
LAUNCH(cusparseSpMM)
LAUNCH(cusparseSpMV)
LAUNCH(cusparseSpSM_analysis)
LAUNCH(cusparseSpSM_solve)
LAUNCH(cusparseSpSV_analysis)
LAUNCH(cusparseSpSV_solve)
LAUNCH(cusparseXcoo2csr)
LAUNCH(cusparseXcoosortByRow)
LAUNCH(cusparseXcsrsort)
LAUNCH_ALL(cusparse, bsrmm)
LAUNCH_ALL(cusparse, bsrmv)
LAUNCH_ALL(cusparse, bsrsm2_analysis)
LAUNCH_ALL(cusparse, bsrsm2_solve)
LAUNCH_ALL(cusparse, bsrsv2_analysis)
LAUNCH_ALL(cusparse, bsrsv2_solve)
SIZE(cusparseSDDMM_bufferSize, size_t, 10)
SIZE(cusparseSpMM_bufferSize, size_t, 10)
SIZE(cusparseSpMV_bufferSize, size_t, 9)
SIZE(cusparseSpSM_bufferSize, size_t, 10)
SIZE(cusparseSpSV_bufferSize, size_t, 9)
SIZE(cusparseXcoosort_bufferSizeExt, size_t, 6)
SIZE(cusparseXcsrsort_bufferSizeExt, size_t, 6)
SPARSE_SIZE_ALL(bsrsm2_bufferSize, int, 13)
SPARSE_SIZE_ALL(bsrsv2_bufferSize, int, 11)

// These would hand the made-up handle to the real library.
#define REFUSE(call) \
  int call() { return unknown(#call), 10; }  // CUSPARSE_STATUS_NOT_SUPPORTED
REFUSE(cusparseSpGEMM_workEstimation)
REFUSE(cusparseScsrgeam2_bufferSizeExt)
REFUSE(cusparseDcsrgeam2_bufferSizeExt)
REFUSE(cusparseCcsrgeam2_bufferSizeExt)
REFUSE(cusparseZcsrgeam2_bufferSizeExt)

}  // extern "C"
