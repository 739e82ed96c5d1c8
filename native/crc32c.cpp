#include "crc32c.h"

#include <array>

namespace stoker {
namespace {

using Tables = std::array<std::array<uint32_t, 256>, 8>;

// tables[k][b] is the register after byte b and then k zero bytes.
constexpr Tables make_tables() {
  Tables tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (size_t k = 0; k < 8; ++k) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78u : 0);
      tables[k][byte] = crc;
    }
  }
  return tables;
}

constexpr Tables kTables = make_tables();

uint32_t update_portable(uint32_t crc, const uint8_t* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) {
    const uint64_t word = load<uint64_t>(data) ^ crc;
    crc = 0;
    for (size_t k = 0; k < 8; ++k) crc ^= kTables[7 - k][(word >> 8 * k) & 0xff];
  }
  for (; size; ++data, --size) crc = (crc >> 8) ^ kTables[0][(crc ^ *data) & 0xff];
  return crc;
}

}  // namespace

const std::vector<CrcKernel>& crc_kernels() {
  static const std::vector<CrcKernel> kernels = [] {
    std::vector<CrcKernel> found{{"portable", update_portable}};
    add_x86_crc_kernels(found);
    add_arm_crc_kernels(found);
    return found;
  }();
  return kernels;
}

uint32_t crc32c(const uint8_t* data, size_t size) {
  static const auto update = crc_kernels().back().update;
  return ~update(~0u, data, size);
}

}  // namespace stoker
