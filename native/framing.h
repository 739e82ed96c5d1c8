// TFRecord framing: a length and its checksum, then the payload and its checksum.
#pragma once

#include <vector>

#include "crc32c.h"

namespace stoker {

constexpr size_t kHeaderBytes = 12;
constexpr size_t kFrameBytes = 16;
constexpr uint64_t kMaxRecordBytes = uint64_t{1} << 31;

// Where a framed record lies: in a block of memory, or in its file when `block` is kInFile.
struct Span {
  int64_t block, start, size;
  int64_t offset;  // in the file's (decompressed) bytes
};
constexpr int64_t kInFile = -1;
constexpr int64_t kNowhere = -2;  // the row has failed already

inline uint32_t mask_crc(uint32_t crc) { return ((crc >> 15) | (crc << 17)) + 0xa282ead8u; }

inline uint32_t masked_crc(const uint8_t* data, size_t size) { return mask_crc(crc32c(data, size)); }

inline bool header_is_intact(const uint8_t* header) { return masked_crc(header, 8) == load<uint32_t>(header + 8); }

// Up to `most` whole records from `start` of block 0, stopping at a damaged header. The block's
// first byte is byte `base` of its file.
std::vector<Span> walk(Bytes block, size_t start, size_t most, int64_t base);

// The first place at or after `start` where an intact header lies, or -1.
int64_t find_header(Bytes block, size_t start);

// The length that a damaged header held if just one of its bytes is wrong, else -1.
int64_t mend_header(const uint8_t* header);

// Writes payload.size + kFrameBytes bytes.
void frame(Bytes payload, uint8_t* out);

}  // namespace stoker
