// CRC32C kernels for x86-64. Each is compiled for its own target and offered only where it runs.
#include "crc32c.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>

#define SSE42 __attribute__((target("sse4.2")))
#define PCLMUL __attribute__((target("sse4.2,pclmul")))
#define AVX2 __attribute__((target("sse4.2,pclmul,avx2,vpclmulqdq")))

namespace stoker {
namespace {

// kShift[w] is x^(64w - 33) mod P: the multiplier that moves a register past w words of zeros.
constexpr size_t kMaxWords = 1024;
uint32_t kShift[kMaxWords + 1];

SSE42 void fill_shifts() {
  kShift[1] = 1;
  for (size_t w = 2; w <= kMaxWords; ++w) kShift[w] = _mm_crc32_u64(kShift[w - 1], 0);
}

SSE42 inline uint64_t step(uint64_t crc, const uint8_t* word) {
  return _mm_crc32_u64(crc, load<uint64_t>(word));
}

SSE42 inline uint32_t update_sse42(uint32_t start, const uint8_t* data, size_t size) {
  uint64_t wide = start;
  for (; size >= 8; data += 8, size -= 8) wide = step(wide, data);
  uint32_t crc = wide;
  if (size & 4) crc = _mm_crc32_u32(crc, load<uint32_t>(data)), data += 4;
  if (size & 2) crc = _mm_crc32_u16(crc, load<uint16_t>(data)), data += 2;
  if (size & 1) crc = _mm_crc32_u8(crc, *data);
  return crc;
}

PCLMUL inline uint32_t shift(uint32_t crc, size_t words) {
  const __m128i product = _mm_clmulepi64_si128(_mm_cvtsi32_si128(crc), _mm_cvtsi32_si128(kShift[words]), 0);
  return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

// The crc32 instruction takes three cycles but starts one each cycle, so three streams fill it.
PCLMUL inline uint32_t update_pclmul(uint32_t crc, const uint8_t* data, size_t size) {
  while (size >= 96) {
    const size_t words = std::min(size / 24, kMaxWords / 2), lane = 8 * words;
    uint64_t a = crc, b = 0, c = 0;
    for (const uint8_t* at = data; at != data + lane; at += 8) {
      a = step(a, at);
      b = step(b, at + lane);
      c = step(c, at + 2 * lane);
    }
    crc = shift(a, 2 * words) ^ shift(b, words) ^ c;
    data += 3 * lane;
    size -= 3 * lane;
  }
  return update_sse42(crc, data, size);
}

AVX2 inline __m256i load256(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

AVX2 inline __m256i distance(size_t words) {
  return _mm256_set_epi64x(kShift[words], kShift[words + 1], kShift[words], kShift[words + 1]);
}

AVX2 inline __m256i fold(__m256i value, __m256i by, __m256i onto) {
  return _mm256_clmulepi64_epi128(value, by, 0x00) ^ _mm256_clmulepi64_epi128(value, by, 0x11) ^ onto;
}

// Carry-less multiplies and crc32 use different units, so each block is shared between them:
// a round folds 128 bytes of its front, and takes 40 bytes from each of three streams behind.
AVX2 uint32_t update_avx2(uint32_t crc, const uint8_t* data, size_t size) {
  constexpr size_t kFolded = 128, kStreamed = 40, kRound = kFolded + 3 * kStreamed;
  while (size >= 4 * kRound) {
    const size_t rounds = std::min<size_t>(size / kRound, 64), lane = rounds * kStreamed;
    const uint8_t* stream = data + rounds * kFolded;
    __m256i x0 = load256(data) ^ _mm256_set_epi64x(0, 0, 0, crc);
    __m256i x1 = load256(data + 32), x2 = load256(data + 64), x3 = load256(data + 96);
    const __m256i by128 = distance(16);
    uint64_t a = 0, b = 0, c = 0;
    for (size_t round = 1;; ++round) {
#pragma GCC unroll 5
      for (size_t at = 0; at < kStreamed; at += 8) {
        a = step(a, stream + at);
        b = step(b, stream + lane + at);
        c = step(c, stream + 2 * lane + at);
      }
      if (round == rounds) break;
      stream += kStreamed;
      const uint8_t* next = data + round * kFolded;
      x0 = fold(x0, by128, load256(next));
      x1 = fold(x1, by128, load256(next + 32));
      x2 = fold(x2, by128, load256(next + 64));
      x3 = fold(x3, by128, load256(next + 96));
    }
    const __m256i x = fold(fold(x0, distance(8), x2), distance(4), fold(x1, distance(8), x3));
    uint64_t front = _mm_crc32_u64(0, _mm256_extract_epi64(x, 0));
    front = _mm_crc32_u64(front, _mm256_extract_epi64(x, 1));
    front = _mm_crc32_u64(front, _mm256_extract_epi64(x, 2));
    front = _mm_crc32_u64(front, _mm256_extract_epi64(x, 3));
    const size_t words = lane / 8;
    crc = shift(front, 3 * words) ^ shift(a, 2 * words) ^ shift(b, words) ^ c;
    data += rounds * kRound;
    size -= rounds * kRound;
  }
  return update_pclmul(crc, data, size);
}

}  // namespace

void add_x86_crc_kernels(std::vector<CrcKernel>& kernels) {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("sse4.2")) return;
  kernels.push_back({"sse4.2", update_sse42});
  if (!__builtin_cpu_supports("pclmul")) return;
  fill_shifts();
  kernels.push_back({"pclmul", update_pclmul});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
    kernels.push_back({"avx2", update_avx2});
  }
}

}  // namespace stoker
#else
void stoker::add_x86_crc_kernels(std::vector<CrcKernel>&) {}
#endif
