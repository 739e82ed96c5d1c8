// Finds records by their number across many files.
#pragma once

#include <optional>

#include "records.h"

namespace stoker {

constexpr int64_t kPageRecords = 62;

struct Page {
  int64_t offsets[kPageRecords + 1];
  int64_t checksum;  // CRC32C of the offsets, plus the page's number
};

// One file's offsets: computed from `stride`, or held in memory, or read from `stored` as they are needed.
struct FileIndex {
  int64_t count, size, stride;
  const Page* pages;
  std::optional<File> stored;
  int64_t stored_at;
};

class RecordIndex {
 public:
  explicit RecordIndex(std::vector<FileIndex> files);
  int64_t count() const { return starts_.back(); }

  // Turns each tag's ordinal into a file and an ordinal within it, and writes its span.
  // Returns the number of a file whose stored offsets were unusable, with the tags as they were, or else -1.
  int64_t locate(Tag* tags, Span* spans, size_t rows) const;

 private:
  std::vector<FileIndex> files_;
  std::vector<int64_t> starts_;
};

}  // namespace stoker
