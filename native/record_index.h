// Finds records by their number across many files.
#pragma once

#include <optional>

#include "records.h"

namespace stoker {

// One file's offsets: computed from `stride`, or held in memory, or read from `stored` as they are needed.
struct FileIndex {
  int64_t count, size, stride;
  const int64_t* offsets;  // count + 1 of them
  std::optional<File> stored;
  int64_t stored_at;
};

class RecordIndex {
 public:
  explicit RecordIndex(std::vector<FileIndex> files);
  int64_t count() const { return starts_.back(); }

  // Turns each tag's ordinal into a file and an ordinal within it, and writes its span.
  // Returns the number of a file whose stored offsets were unusable, or -1.
  int64_t locate(Tag* tags, Span* spans, size_t rows) const;

 private:
  std::vector<FileIndex> files_;
  std::vector<int64_t> starts_;
};

}  // namespace stoker
