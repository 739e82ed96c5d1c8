// Every call that only Linux has, each with what other POSIX systems get instead. machine/linux.py does the same for
// the Python.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>

#ifdef __GLIBC__
#include <malloc.h>
#endif
#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace stoker {

inline int64_t modified_ns(const struct stat& status) {
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return time.tv_sec * int64_t{1000000000} + time.tv_nsec;
}

// Whether reading this byte would wait for the disk. Elsewhere it is taken not to.
inline bool waits_for_disk([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset) {
#ifdef RWF_NOWAIT
  uint8_t byte;
  const iovec to{&byte, 1};
  return preadv2(descriptor, &to, 1, offset, RWF_NOWAIT) < 0 && errno == EAGAIN;
#else
  return false;
#endif
}

// This and the next two are advice, which other systems go without.
inline void start_reading([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset,
                          [[maybe_unused]] int64_t size) {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(descriptor, offset, size, POSIX_FADV_WILLNEED);
#endif
}

inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
}

inline void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// How long this thread has been ready to run with no core to run on, or 0 where the system does not say.
inline double core_wait_seconds() {
  const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  char text[96] = {};
  double running = 0, waiting = 0;
  if (read(file, text, sizeof text - 1) > 0) std::sscanf(text, "%lf %lf", &running, &waiting);
  close(file);
  return waiting * 1e-9;
}

// Elsewhere, only if the compiler may assume it.
inline bool has_arm_crc() {
#if defined(__linux__) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#elif defined(__ARM_FEATURE_CRC32)
  return true;
#else
  return false;
#endif
}

}  // namespace stoker
