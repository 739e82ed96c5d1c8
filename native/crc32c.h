// CRC32C, with the fastest kernel that this CPU can run.
#pragma once

#include <vector>

#include "bytes.h"

namespace stoker {

struct CrcKernel {
  const char* name;
  // Works on the bare register: the caller inverts it before and after.
  uint32_t (*update)(uint32_t crc, const uint8_t* data, size_t size);
};

// The kernels that this CPU supports, slowest first. The first is portable.
const std::vector<CrcKernel>& crc_kernels();
void add_x86_crc_kernels(std::vector<CrcKernel>& kernels);
void add_arm_crc_kernels(std::vector<CrcKernel>& kernels);

uint32_t crc32c(const uint8_t* data, size_t size);

}  // namespace stoker
