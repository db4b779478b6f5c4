#include "torch_symbols.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string>

namespace alloclab {
namespace {

constexpr int kHeaderWords = 2, kMostSlots = 96;
constexpr char kPluggable[] = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";

void* loaded(const char* library) { return dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

void* find(const char* library, const std::string& symbol) {
  void* const handle = loaded(library);
  return handle ? dlsym(handle, symbol.c_str()) : nullptr;
}

}  // namespace

void* in_c10(const char* symbol) { return find("libc10_cuda.so", symbol); }

int slot_of(std::initializer_list<const char*> signatures) {
  const std::string name = kPluggable;
  void** const table = static_cast<void**>(find("libtorch_cuda.so", "_ZTVN" + name + "E"));
  for (const char* signature : signatures) {
    void* method = find("libtorch_cuda.so", "_ZN" + name + signature);
    if (!method) method = find("libtorch_cuda.so", "_ZNK" + name + signature);
    for (int slot = 0; table && method && slot < kMostSlots; ++slot) {
      if (table[kHeaderWords + slot] == method) return slot;
    }
  }
  return -1;
}

// A library calls another through a table of addresses, which the loader fills in as its relocations say.
bool redirect_in_c10(const char* function, void* to) {
  link_map* library = nullptr;
  if (void* const handle = loaded("libc10_cuda.so"); !handle || dlinfo(handle, RTLD_DI_LINKMAP, &library)) return false;
  const auto entry = [&](int tag) -> uintptr_t {
    for (const ElfW(Dyn)* each = library->l_ld; each->d_tag != DT_NULL; ++each) {
      if (each->d_tag == tag) return each->d_un.d_val;
    }
    return 0;
  };
  const auto* const symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
  const auto* const names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  const auto* const relocations = reinterpret_cast<const ElfW(Rela)*>(entry(DT_JMPREL));
  for (size_t i = 0; i < entry(DT_PLTRELSZ) / sizeof *relocations; ++i) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, function) != 0) continue;
    const uintptr_t address = library->l_addr + relocations[i].r_offset, page_bytes = getpagesize();
    if (mprotect(reinterpret_cast<void*>(address & ~(page_bytes - 1)), page_bytes, PROT_READ | PROT_WRITE))
      return false;
    *reinterpret_cast<void**>(address) = to;
    return true;
  }
  return false;
}

}  // namespace alloclab
