// The rows of a cache. A record is a row's fields and a checksum, so that any row can be verified alone.
#pragma once

#include <string>
#include <vector>

#include "order.h"
#include "pool.h"

namespace stoker {

constexpr int64_t kVaries = -1;  // the width of a field that has its length before it
// Why a row cannot be had. A value above 0 is an errno.
constexpr int kAbsent = -1, kDamaged = -2, kTooLarge = -3;

// A file, or memory that someone else owns. It holds no descriptor, mapped or not.
class Extent {
 public:
  explicit Extent(Bytes memory) : memory_(memory) {}
  // Maps the first `mapped` bytes if it can. All else is read when it is needed.
  Extent(std::string path, size_t mapped);
  Extent(const Extent&) = delete;
  ~Extent();

  const std::string& path() const { return path_; }
  Bytes memory() const { return memory_; }

 private:
  std::string path_;
  Bytes memory_;
};

struct CachedSegment {
  Extent records;
  Extent ends;  // where each record ends, if they differ in size
  uint32_t salt;
};

// The positions from `start` to `stop` are the records from `start + shift` on.
struct Run {
  int64_t start, stop, shift;
};

struct WantedRecord {
  const CachedSegment* segment;
  int64_t record;
  size_t row;
};

struct Unreadable {
  int problem = 0;
  size_t row = 0;
};

struct Field {
  Bytes values;
  int64_t width;
  const int64_t* offsets;  // of each row's value, and of the end, if the width varies
};

// Writes `count` records, numbered from `first`. `out` must have room for exactly those.
void pack_records(const std::vector<Field>& fields, size_t count, uint32_t salt, int64_t first, uint8_t* out);

// Verifies the records, and gives two buffers for each field: its values, and their offsets if its width varies.
// If they take more than `room` bytes, and that is not 0, it gives none and names the first row that does not fit.
Unreadable unpack_records(std::vector<WantedRecord> wanted, const std::vector<int64_t>& widths,
                          const std::shared_ptr<Pool>& pool, std::vector<Buffer>& out, uint64_t room = 0);

// Where the first `count` records of a segment whose records vary end. 0 if that cannot be read.
uint64_t end_of_records(const CachedSegment& segment, uint64_t count);

// Writes into a file that exists. Returns an errno, or 0.
int write_at(const std::string& path, int64_t offset, Bytes data);

}  // namespace stoker
