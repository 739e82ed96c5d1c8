#include "record_index.h"

#include <algorithm>

#include "open_file.h"

namespace stoker {
namespace {

bool fetch(OpenFile& open, const FileIndex& file, int64_t number, Page& page) {
  uint8_t* bytes = reinterpret_cast<uint8_t*>(&page);
  if (!file.stored || open.use(*file.stored)) return false;
  if (open.read(bytes, sizeof page, file.stored_at + number * sizeof page)) return false;
  return page.checksum == crc32c(bytes, sizeof page.offsets) + number;
}

}  // namespace

RecordIndex::RecordIndex(std::vector<FileIndex> files) : files_(std::move(files)), starts_{0} {
  for (const FileIndex& file : files_) starts_.push_back(starts_.back() + file.count);
}

int64_t RecordIndex::locate(Tag* tags, Span* spans, size_t rows) const {
  OpenFile stored;
  Page fetched;  // It serves a run of neighbouring rows.
  std::pair<int64_t, int64_t> fetched_for{-1, 0};
  for (size_t row = 0; row < rows; ++row) {
    Tag& tag = tags[row];
    tag.split = std::upper_bound(starts_.begin(), starts_.end(), tag.ordinal) - starts_.begin() - 1;
    tag.ordinal -= starts_[tag.split];
    const FileIndex& file = files_[tag.split];
    int64_t start = tag.ordinal * file.stride, stop = start + file.stride;
    if (!file.stride) {
      const int64_t number = tag.ordinal / kPageRecords, place = tag.ordinal % kPageRecords;
      const bool at_hand = file.pages || fetched_for == std::pair(tag.split, number);
      if (at_hand || fetch(stored, file, number, fetched)) {
        const Page& page = file.pages ? file.pages[number] : fetched;
        start = page.offsets[place], stop = page.offsets[place + 1];
        if (!at_hand) fetched_for = {tag.split, number};
      }
    }
    if (start < 0 || stop <= start || stop > file.size) {
      const int64_t unusable = tag.split;
      for (Tag* done = tags; done <= &tag; ++done) done->ordinal += starts_[std::exchange(done->split, 0)];
      return unusable;
    }
    spans[row] = {kInFile, start, stop - start, start};
  }
  return -1;
}

}  // namespace stoker
