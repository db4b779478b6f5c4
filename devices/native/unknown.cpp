// Any call in NVIDIA's headers that no other file answers says so on stderr and returns "not supported".
// This file includes none of those headers, so that one signature can stand in for them all.

namespace vgpu {
int unknown(const char* call);
}

#define UNKNOWN(call) \
  extern "C" __attribute__((weak)) int call() { return vgpu::unknown(#call); }
#include "declared_calls.inc"
