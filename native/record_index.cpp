#include "record_index.h"

#include <algorithm>

#include "open_file.h"

namespace stoker {

RecordIndex::RecordIndex(std::vector<FileIndex> files) : files_(std::move(files)), starts_{0} {
  for (const FileIndex& file : files_) starts_.push_back(starts_.back() + file.count);
}

int64_t RecordIndex::locate(Tag* tags, Span* spans, size_t rows) const {
  OpenFile stored;
  // Stored offsets are fetched a page at a time, which serves a run of neighbouring rows.
  int64_t page[64], page_file = -1, page_first = 0, page_count = 0;
  for (size_t row = 0; row < rows; ++row) {
    Tag& tag = tags[row];
    tag.split = std::upper_bound(starts_.begin(), starts_.end(), tag.ordinal) - starts_.begin() - 1;
    tag.ordinal -= starts_[tag.split];
    const FileIndex& file = files_[tag.split];
    int64_t start = tag.ordinal * file.stride, stop = start + file.stride;
    if (file.offsets) {
      start = file.offsets[tag.ordinal], stop = file.offsets[tag.ordinal + 1];
    } else if (file.stored) {
      if (page_file != tag.split || tag.ordinal < page_first || tag.ordinal + 1 >= page_first + page_count) {
        page_file = tag.split, page_first = tag.ordinal;
        page_count = std::min<int64_t>(std::size(page), file.count + 1 - page_first);
        uint8_t* to = reinterpret_cast<uint8_t*>(page);
        if (stored.use(*file.stored) || stored.read(to, 8 * page_count, file.stored_at + 8 * page_first)) {
          return tag.split;
        }
      }
      start = page[tag.ordinal - page_first], stop = page[tag.ordinal - page_first + 1];
    }
    if (start < 0 || stop <= start || stop > file.size) return tag.split;
    spans[row] = {kInFile, start, stop - start, start};
  }
  return -1;
}

}  // namespace stoker
