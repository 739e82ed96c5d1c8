// Resize kernels for x86-64. They are compiled for their own target and offered only where they run.
#include "resize.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>

#define AVX2 __attribute__((target("avx2")))

namespace stoker {
namespace {

AVX2 inline __m256i load32(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// kPairs is the number of pairs of taps, or 0 for any.
template <size_t kPairs>
AVX2 void blend(const uint8_t* const* rows, const int16_t* weights, size_t taps, size_t count, int16_t* out) {
  constexpr int kShift = kWeightBits - kFractionBits;
  const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kShift - 1));
  for (size_t next = 0; next < count; next += 32) {
    const size_t at = std::min(next, count - 32);  // The last vector overlaps the one before it.
    __m256i sums[4] = {half, half, half, half};
    for (size_t tap = 0; tap < (kPairs ? 2 * kPairs : taps); tap += 2) {
      const __m256i weight = _mm256_set1_epi32(load<int32_t>(reinterpret_cast<const uint8_t*>(weights + tap)));
      const __m256i upper = load32(rows[tap] + at), lower = load32(rows[tap + 1] + at);
      const __m256i both[2] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
      for (int k = 0; k < 2; ++k) {
        sums[2 * k] = _mm256_add_epi32(sums[2 * k], _mm256_madd_epi16(_mm256_unpacklo_epi8(both[k], zero), weight));
        sums[2 * k + 1] =
            _mm256_add_epi32(sums[2 * k + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(both[k], zero), weight));
      }
    }
    const __m256i low = _mm256_packs_epi32(_mm256_srai_epi32(sums[0], kShift), _mm256_srai_epi32(sums[1], kShift));
    const __m256i high = _mm256_packs_epi32(_mm256_srai_epi32(sums[2], kShift), _mm256_srai_epi32(sums[3], kShift));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at), _mm256_permute2x128_si256(low, high, 0x20));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at + 16), _mm256_permute2x128_si256(low, high, 0x31));
  }
}

void blend_rows(const uint8_t* const* rows, const int16_t* weights, size_t taps, size_t count, int16_t* out) {
  (count < 32 ? blend_rows_portable : taps == 2 ? blend<1> : blend<0>)(rows, weights, taps, count, out);
}

// Byte shuffles for 1 to 4 channels. `pair` puts each channel of two neighbouring pixels side by side, and `pack`
// closes the gaps between four pixels of four bytes.
struct Shuffles {
  int8_t pair[5][16], pack[5][16];
};

constexpr Shuffles make_shuffles() {
  Shuffles shuffles{};
  for (int channels = 1; channels <= 4; ++channels) {
    for (int byte = 0; byte < 16; ++byte) {
      shuffles.pair[channels][byte] = byte / 4 < channels ? 2 * (byte / 2 % 2 * channels + byte / 4) + byte % 2 : -1;
      shuffles.pack[channels][byte] = byte < 4 * channels ? byte / channels * 4 + byte % channels : -1;
    }
  }
  return shuffles;
}

constexpr Shuffles kShuffles = make_shuffles();

AVX2 inline __m256i load_halves(const void* low, const void* high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(low))),
                                 _mm_loadu_si128(static_cast<const __m128i*>(high)), 1);
}

// Each half of a vector holds the sums of one pixel.
template <size_t kPairs>
AVX2 void filter(const int16_t* row, const RowFilter& taps, uint8_t* out) {
  constexpr int kShift = kWeightBits + kFractionBits;
  const size_t channels = taps.channels, pairs = kPairs ? kPairs : taps.pairs;
  const __m256i half = _mm256_set1_epi32(1 << (kShift - 1));
  const __m256i pair_up = load_halves(kShuffles.pair[channels], kShuffles.pair[channels]);
  const __m256i pack = load_halves(kShuffles.pack[channels], kShuffles.pack[channels]);
  const int16_t* weights = taps.weights.data();
  for (const size_t *at = taps.offsets.data(), *end = at + taps.offsets.size(); at < end; at += kPixelGroup) {
    __m256i sums[4] = {half, half, half, half};
    for (size_t pair = 0; pair < pairs; ++pair) {
      const int16_t* values = row + 2 * pair * channels;
      for (int k = 0; k < 4; ++k, weights += 16) {
        const __m256i paired = _mm256_shuffle_epi8(load_halves(values + at[k], values + at[k + 4]), pair_up);
        sums[k] = _mm256_add_epi32(sums[k], _mm256_madd_epi16(paired, load32(weights)));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kShift);
    const __m256i bytes = _mm256_shuffle_epi8(
        _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3])), pack);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_castsi256_si128(bytes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 4 * channels), _mm256_extracti128_si256(bytes, 1));
    out += kPixelGroup * channels;
  }
}

void filter_row(const int16_t* row, const RowFilter& taps, uint8_t* out) {
  const auto vectorized = taps.pairs == 1 ? filter<1> : taps.pairs == 2 ? filter<2> : filter<0>;
  (taps.channels > 4 ? filter_row_portable : vectorized)(row, taps, out);
}

}  // namespace

void add_x86_resize_kernels(std::vector<ResizeKernel>& kernels) {
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", blend_rows, filter_row});
}

}  // namespace stoker
#else
void stoker::add_x86_resize_kernels(std::vector<ResizeKernel>&) {}
#endif
