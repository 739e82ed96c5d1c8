#include "records.h"

#include <algorithm>

#include "open_file.h"

namespace stoker {
namespace {

// Neighbours are read together up to this size, which stays in the L2 cache while it is checked and parsed.
constexpr int64_t kReadBytes = 256 << 10;
// A record beyond this size is read twice: its checksum must vouch for its length before it is given memory.
constexpr int64_t kTrustedBytes = 64 << 20;

// `size` is what the span expects, of which `header` holds at least the first kHeaderBytes, if there are so many.
Fault check_header(const uint8_t* header, size_t size) {
  if (size < kHeaderBytes) return {Problem::cut, -1};
  if (!header_is_intact(header)) return {Problem::bad_header};
  const int64_t length = load<int64_t>(header);
  if (static_cast<uint64_t>(length) > kMaxRecordBytes) return {Problem::too_long, length};
  if (length + kFrameBytes != size) return {Problem::misplaced, length};
  return {};
}

Fault check(Bytes framed) {
  if (const Fault fault = check_header(framed.data, framed.size)) return fault;
  const uint32_t crc = masked_crc(framed.data + kHeaderBytes, framed.size - kFrameBytes);
  return {crc == load<uint32_t>(framed.end() - 4) ? Problem::none : Problem::bad_payload};
}

class Reader {
 public:
  Reader(const Records& records, const std::shared_ptr<Pool>& pool) : records_(records), scratch_(pool) {
    places_.reserve(records.count);
    for (size_t row = 0; row < records.count; ++row) {
      const Span& span = records.spans[row];
      places_.push_back({span.block == kInFile ? records.tags[row].split : -1, span.offset, row});
    }
  }

  // Puts the rows in the order of their files and offsets. Returns whether that moved any.
  bool sort() {
    const auto before = [](const Place& a, const Place& b) {
      return a.file != b.file ? a.file < b.file : a.file >= 0 && a.offset < b.offset;
    };
    if (std::is_sorted(places_.begin(), places_.end(), before)) return false;
    std::sort(places_.begin(), places_.end(), before);
    return true;
  }

  // Calls visit(row, framed bytes, fault) for each row. The bytes last until the next call.
  template <class Visit>
  void each(Visit visit, const Sink& sink) {
    for (size_t i = 0; i < places_.size();) {
      const Span& first = span(i);
      if (first.block != kInFile) {
        visit(places_[i++].row, in_memory(first), Fault{});
        continue;
      }
      size_t stop = i + 1;
      int64_t size = first.size;
      while (stop < places_.size() && places_[stop].file == places_[i].file &&
             places_[stop].offset == first.offset + size && size + span(stop).size <= kReadBytes) {
        size += span(stop++).size;
      }
      sink.expect(places_[i].row);
      const Fault fault = read(i, size);
      for (; i < stop; ++i) {
        const Span& one = span(i);
        const Bytes framed = fault ? Bytes{} : Bytes{scratch_.data() + (one.offset - first.offset), size_t(one.size)};
        visit(places_[i].row, framed, fault);
      }
    }
  }

 private:
  struct Place {
    int64_t file, offset;  // file is -1 for a row that needs no read
    size_t row;
  };

  const Span& span(size_t place) const { return records_.spans[places_[place].row]; }

  Bytes in_memory(const Span& span) {
    if (span.block == kNowhere) return {};
    const Bytes block = records_.blocks[span.block], framed{block.data + span.start, size_t(span.size)};
    if (size_t(block.end() - framed.end()) >= kSlack) return framed;
    std::memcpy(scratch_.reserve(framed.size + kSlack), framed.data, framed.size);
    return {scratch_.data(), framed.size};
  }

  Fault read(size_t place, int64_t size) {
    const Place& first = places_[place];
    if (const Fault fault = file_.use(records_.files[first.file])) return fault;
    if (place == 0 || places_[place - 1].file != first.file) announce(place);
    if (size > kReadBytes) {
      // An index entry can cover any amount of damage, so the header must vouch for the allocation.
      uint8_t header[kHeaderBytes];
      if (const Fault fault = file_.read(header, kHeaderBytes, first.offset)) return fault;
      if (const Fault fault = check_header(header, size)) return fault;
    }
    if (size > kTrustedBytes) {
      if (const Fault fault = check_in_pieces(first.offset + kHeaderBytes, size - kFrameBytes)) return fault;
    }
    scratch_.reserve(std::max(size, kReadBytes) + kSlack);  // Most chunks then ask the pool for one size.
    return file_.read(scratch_.reserve(size + kSlack), size, first.offset);
  }

  Fault check_in_pieces(int64_t offset, int64_t length) {
    uint8_t* piece = scratch_.reserve(kReadBytes);
    uint32_t crc = ~0u;
    for (int64_t done = 0; done < length; done += kReadBytes) {
      const int64_t size = std::min(length - done, kReadBytes);
      if (const Fault fault = file_.read(piece, size, offset + done)) return fault;
      crc = crc_kernels().back().update(crc, piece, size);
    }
    if (const Fault fault = file_.read(piece, 4, offset + length)) return fault;
    return {mask_crc(~crc) == load<uint32_t>(piece) ? Problem::none : Problem::bad_payload};
  }

  // Scattered reads of a file that is not cached would each wait for the disk. This asks for all at once.
  void announce(size_t first) {
    size_t stop = first + 1;
    while (stop < places_.size() && places_[stop].file == places_[first].file) ++stop;
    if (stop - first < 2 || places_[first].offset + span(first).size == places_[first + 1].offset) return;
    if (!file_.is_cold(places_[first].offset) && !file_.is_cold(places_[stop - 1].offset)) return;
    for (size_t i = first; i < stop; ++i) file_.will_need(places_[i].offset, std::min(span(i).size, kReadBytes));
  }

  const Records& records_;
  std::vector<Place> places_;
  OpenFile file_;
  Buffer scratch_;
};

class PayloadSink : public Sink {
 public:
  PayloadSink(const std::shared_ptr<Pool>& pool, size_t expected_bytes) : data_(pool), offsets_(pool) {
    data_.reserve(expected_bytes);
    offsets_.push(0);
  }
  Fault add(size_t, Bytes payload) override {
    data_.append(payload);
    offsets_.push(data_.size());
    return {};
  }
  void blank(size_t) override { offsets_.push(data_.size()); }
  std::vector<Buffer> finish() override {
    std::vector<Buffer> out;
    out.push_back(std::move(data_));
    out.push_back(std::move(offsets_));
    return out;
  }

 private:
  Buffer data_, offsets_;
};

}  // namespace

std::vector<Fault> read_records(const Records& records, Sink& sink, const std::shared_ptr<Pool>& pool) {
  std::vector<Fault> faults;
  const auto deliver = [&](size_t row, Bytes framed, Fault fault) {
    const Span& span = records.spans[row];
    if (span.block == kNowhere) return sink.blank(row);
    if (!fault) fault = check(framed);
    if (!fault) fault = sink.add(row, {framed.data + kHeaderBytes, framed.size - kFrameBytes});
    if (!fault) return;
    if (fault.problem == Problem::misplaced && span.block == kInFile &&
        span.offset + fault.found + int64_t{kFrameBytes} > records.files[records.tags[row].split].size) {
      fault.problem = Problem::cut;
    }
    fault.row = row;
    faults.push_back(fault);
    sink.blank(row);
  };

  Reader reader(records, pool);
  if (!reader.sort() || !sink.ordered()) {
    reader.each(deliver, sink);
    return faults;
  }
  struct Staged {
    size_t start, size;
    Fault fault;
  };
  std::vector<Staged> staged(records.count);
  Buffer stage(pool);
  reader.each([&](size_t row, Bytes framed, Fault fault) {
    staged[row] = {stage.size(), framed.size, fault};
    stage.append(framed);
  }, sink);
  stage.reserve(kSlack);
  for (size_t row = 0; row < records.count; ++row) {
    deliver(row, {stage.data() + staged[row].start, staged[row].size}, staged[row].fault);
  }
  return faults;
}

std::vector<Span> scan(const File& file, int64_t offset, size_t most, Fault& fault) {
  // Up to kSmall, copying a record costs less than a system call for its header alone.
  constexpr int64_t kSmall = 3000, kWindow = 64 << 10;
  std::vector<Span> spans;
  OpenFile open;
  if ((fault = open.use(file))) return spans;
  const std::unique_ptr<uint8_t[]> window(new uint8_t[kWindow]);
  int64_t start = 0, stop = 0, size = INT64_MAX;
  for (; spans.size() < most && offset + int64_t{kFrameBytes} <= file.size; offset += size) {
    if (offset + int64_t{kHeaderBytes} > stop) {
      const int64_t wanted = size > kSmall ? kHeaderBytes : size * std::min<size_t>(most - spans.size(), kWindow);
      start = offset, stop = std::min(offset + std::min(wanted, kWindow), file.size);
      if ((fault = open.read(window.get(), stop - start, start))) break;
    }
    const uint8_t* header = window.get() + (offset - start);
    if (load<uint64_t>(header) > kMaxRecordBytes || !header_is_intact(header)) break;
    size = load<int64_t>(header) + kFrameBytes;
    if (size > file.size - offset) break;
    spans.push_back({kInFile, offset, size, offset});
  }
  return spans;
}

std::unique_ptr<Sink> payload_sink(const std::shared_ptr<Pool>& pool, size_t expected_bytes) {
  return std::make_unique<PayloadSink>(pool, expected_bytes);
}

}  // namespace stoker
