// Finds its way in PyTorch's libraries, which are loaded, by the names that they export. No header of PyTorch's is
// used, so one build serves every release.
#pragma once

#include <initializer_list>

namespace alloclab {

void* in_c10(const char* symbol);  // of libc10_cuda.so or libc10.so; null if neither has it

// The index of a method in the table of any CUDA allocator, or -1. PyTorch's pluggable allocator has the same base
// class as its own, and exports its methods under names that spell out their parameters. One of these must match.
int slot_of(std::initializer_list<const char*> signatures);

// Makes the calls that libc10_cuda.so makes to this function go to another. False if it makes none.
bool redirect_in_c10(const char* function, void* to);

}  // namespace alloclab
