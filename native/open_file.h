// One file at a time, open for positional reads. Nothing is mapped: a file that is cut while mapped
// kills the process, and a read only comes back short.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "records.h"

namespace stoker {

class OpenFile {
 public:
  OpenFile() = default;
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() { close(); }

  // Makes `file` the open one, provided it is still as it was listed.
  Fault use(const File& file) {
    if (current_ == &file) return {};
    close();
    descriptor_ = ::open(file.path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (descriptor_ < 0 || fstat(descriptor_, &status)) return {Problem::unreadable, errno};
#ifdef __APPLE__
    const timespec modified = status.st_mtimespec;
#else
    const timespec modified = status.st_mtim;
#endif
    const int64_t modified_ns = modified.tv_sec * int64_t{1000000000} + modified.tv_nsec;
    if (status.st_size != file.size || modified_ns != file.modified_ns) return {Problem::changed};
    current_ = &file;
    return {};
  }

  Fault read(uint8_t* to, size_t size, int64_t offset) const {
    while (size) {
      const ssize_t got = pread(descriptor_, to, size, offset);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return got ? Fault{Problem::unreadable, errno} : Fault{Problem::changed};
      to += got, size -= got, offset += got;
    }
    return {};
  }

  // Whether reading this byte would wait for the disk.
  bool is_cold([[maybe_unused]] int64_t offset) const {
#ifdef RWF_NOWAIT
    uint8_t byte;
    const iovec to{&byte, 1};
    return preadv2(descriptor_, &to, 1, offset, RWF_NOWAIT) < 0 && errno == EAGAIN;
#else
    return false;
#endif
  }

  void will_need([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) const {
#ifdef POSIX_FADV_WILLNEED
    posix_fadvise(descriptor_, offset, size, POSIX_FADV_WILLNEED);
#endif
  }

 private:
  void close() {
    if (descriptor_ >= 0) ::close(descriptor_);
    descriptor_ = -1;
    current_ = nullptr;
  }

  const File* current_ = nullptr;
  int descriptor_ = -1;
};

}  // namespace stoker
