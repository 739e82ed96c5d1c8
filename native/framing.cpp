#include "framing.h"

namespace stoker {

std::vector<Span> walk(Bytes block, size_t start, size_t most, int64_t base) {
  std::vector<Span> spans;
  while (spans.size() < most && start + kFrameBytes <= block.size) {
    const uint8_t* header = block.data + start;
    const uint64_t length = load<uint64_t>(header);
    if (length > block.size - start - kFrameBytes || length > kMaxRecordBytes || !header_is_intact(header)) break;
    const int64_t at = start, size = length + kFrameBytes;
    spans.push_back({0, at, size, base + at});
    start += size;
    __builtin_prefetch(header + 4 * size);
  }
  return spans;
}

int64_t find_header(Bytes block, size_t start) {
  for (; start + kHeaderBytes <= block.size; ++start) {
    const uint8_t* header = block.data + start;
    if (load<uint64_t>(header) <= kMaxRecordBytes && header_is_intact(header)) return start;
  }
  return -1;
}

int64_t mend_header(const uint8_t* header) {
  uint8_t trial[kHeaderBytes];
  for (size_t at = 0; at < kHeaderBytes; ++at) {
    std::memcpy(trial, header, kHeaderBytes);
    for (int value = 0; value < 256; ++value) {
      trial[at] = value;
      if (load<uint64_t>(trial) <= kMaxRecordBytes && header_is_intact(trial)) return load<int64_t>(trial);
    }
  }
  return -1;
}

void frame(Bytes payload, uint8_t* out) {
  store<uint64_t>(out, payload.size);
  store(out + 8, masked_crc(out, 8));
  std::memcpy(out + kHeaderBytes, payload.data, payload.size);
  store(out + kHeaderBytes + payload.size, masked_crc(payload.data, payload.size));
}

}  // namespace stoker
