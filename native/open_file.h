// One file at a time, open for positional reads. Nothing is mapped: a file that is cut while mapped
// kills the process, and a read only comes back short.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "linux.h"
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
    if (status.st_size != file.size || modified_ns(status) != file.modified_ns) return {Problem::changed};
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

  bool is_cold(int64_t offset) const { return waits_for_disk(descriptor_, offset); }
  void will_need(int64_t offset, int64_t size) const { start_reading(descriptor_, offset, size); }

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
