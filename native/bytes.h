// A view of bytes, and unaligned little-endian loads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Stoker needs a little-endian CPU");

namespace stoker {

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;
  const uint8_t* end() const { return data + size; }
};

template <class T>
inline T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace stoker
