// Copies values into a batch.
#pragma once

#include "bytes.h"

namespace stoker {

constexpr size_t kLine = 64, kAhead = 3072;

// A batch is far larger than the cache, so memcpy would wait for each line that it writes. This asks for
// the lines well ahead, which are usually the next row's. A prefetch past the end is harmless.
inline void copy_out(uint8_t* to, const uint8_t* from, size_t size) {
  for (; size >= kLine; to += kLine, from += kLine, size -= kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(to) + kAhead), 1);
    std::memcpy(to, from, kLine);
  }
  std::memcpy(to, from, size);
}

// Asks for the first lines, for a copy that does not follow another.
inline void prepare_out(uint8_t* to, size_t size) {
  for (size_t at = 0; at < size && at < kAhead; at += kLine) __builtin_prefetch(to + at, 1);
}

}  // namespace stoker
