// The CRC32C kernel for 64-bit ARM, offered only where the CPU has the CRC extension.
#include "crc32c.h"

#if defined(__aarch64__)
#include "linux.h"

#if defined(__clang__)
#define ARM_CRC __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#define ARM_CRC __attribute__((target("+crc")))
#define CRC_WORD __builtin_aarch64_crc32cx
#define CRC_BYTE __builtin_aarch64_crc32cb
#endif

namespace stoker {
namespace {

ARM_CRC uint32_t update_arm(uint32_t crc, const uint8_t* data, size_t size) {
  for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, load<uint64_t>(data));
  for (; size; ++data, --size) crc = CRC_BYTE(crc, *data);
  return crc;
}

}  // namespace

void add_arm_crc_kernels(std::vector<CrcKernel>& kernels) {
  if (has_arm_crc()) kernels.push_back({"arm-crc", update_arm});
}

}  // namespace stoker
#else
void stoker::add_arm_crc_kernels(std::vector<CrcKernel>&) {}
#endif
