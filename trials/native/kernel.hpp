// System calls that the trap lets through. They return -errno, and are safe in a signal handler and after vfork.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cstdint>

namespace rehearsal {

// No trapped call has a sixth argument, so ours carry a pass there. It is tied to the second argument,
// so that a value left in the register is no pass for another call.
constexpr uint32_t kPass = 0xa110c1ab;

inline long raw_call(long number, long a, long b, long c, long d, long e, long f) {
#if defined(__x86_64__)
  register long r10 asm("r10") = d;
  register long r8 asm("r8") = e;
  register long r9 asm("r9") = f;
  asm volatile("syscall; xor %%r9d, %%r9d"
               : "+a"(number), "+r"(r9)
               : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
               : "rcx", "r11", "memory", "cc");
  return number;
#elif defined(__aarch64__)
  register long x8 asm("x8") = number;
  register long x0 asm("x0") = a;
  register long x1 asm("x1") = b;
  register long x2 asm("x2") = c;
  register long x3 asm("x3") = d;
  register long x4 asm("x4") = e;
  register long x5 asm("x5") = f;
  asm volatile("svc 0; mov x5, xzr" : "+r"(x0), "+r"(x5) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
  return x0;
#else
#error "alloclab runs on x86-64 and AArch64"
#endif
}

template <class A = long, class B = long, class C = long, class D = long, class E = long>
long kernel(long number, A a = 0, B b = 0, C c = 0, D d = 0, E e = 0) {
  const uint64_t pass = uint64_t{kPass} << 32 | static_cast<uint32_t>((long)b);
  return raw_call(number, (long)a, (long)b, (long)c, (long)d, (long)e, static_cast<long>(pass));
}

inline long call_with(long number, const long* arguments) {
  return kernel(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
}

// The S_IFMT bits of what is at `path`, links not followed, or -errno.
inline long type_at(const char* path, long folder = AT_FDCWD) {
  struct stat status {};
  const long error = kernel(SYS_newfstatat, folder, path, &status, AT_SYMLINK_NOFOLLOW);
  return error ? error : status.st_mode & S_IFMT;
}

class Descriptor {
 public:
  Descriptor(const char* path, int flags, int mode = 0)
      : number(kernel(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) kernel(SYS_close, number);
  }

  const long number;  // or -errno
};

}  // namespace rehearsal
