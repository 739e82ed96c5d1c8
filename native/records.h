// Reads the records of one chunk, verifies them and hands each payload to a sink.
#pragma once

#include <string>
#include <vector>

#include "framing.h"
#include "order.h"
#include "pool.h"

namespace stoker {

// Why a row failed. formats/tfrecord/faults.py turns these into messages.
enum class Problem {
  none,
  unreadable,   // found: errno
  changed,      // the file is not the one that was listed
  bad_header,
  too_long,     // found: the length
  cut,          // found: the length, or -1 within the header
  misplaced,    // an intact header, but not of the length that the span expects
  bad_payload,
  malformed,
  too_deep,
  missing,
  wrong_kind,   // found: the kind
  wrong_count,  // found: the count
  wrong_size,   // found: the bytes
};

struct Fault {
  Problem problem = Problem::none;
  int64_t found = 0;
  int64_t column = -1;
  int64_t step = -1;
  int64_t row = -1;
  explicit operator bool() const { return problem != Problem::none; }
};

// A payload may be read up to this far past its end, which spares the parser many bounds checks.
constexpr size_t kSlack = 32;

class Sink {
 public:
  virtual ~Sink() = default;
  // Whether rows must come in order. If not, they come in the order that is best for the disk.
  virtual bool ordered() const { return true; }
  // This row comes next, and not after its neighbour: fetch its place in memory while it is being read.
  virtual void expect(size_t) const {}
  virtual Fault add(size_t row, Bytes payload) = 0;
  // Fills the place of a row that failed, undoing whatever `add` left of it.
  virtual void blank(size_t row) = 0;
  virtual std::vector<Buffer> finish() = 0;
};

struct File {
  std::string path;
  int64_t size, modified_ns;
};

struct Records {
  const std::vector<File>& files;
  const std::vector<Bytes>& blocks;
  const Tag* tags;  // tag.split picks the file
  const Span* spans;
  size_t count;
};

std::vector<Fault> read_records(const Records& records, Sink& sink, const std::shared_ptr<Pool>& pool);

// Finds up to `most` whole records from `offset`, stopping at a damaged header or a read that fails.
std::vector<Span> scan(const File& file, int64_t offset, size_t most, Fault& fault);

// Keeps payloads as they are. Finishes with their bytes and their offsets.
std::unique_ptr<Sink> payload_sink(const std::shared_ptr<Pool>& pool, size_t expected_bytes);

}  // namespace stoker
