// The portable screen, and emulations by which the AVX-512 ones are tested on any CPU.
#include "screen.h"

#include <cfloat>
#include <cmath>

namespace stoker {
namespace {

struct Float32 {
  using Words = uint32_t __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));
  using Sums = Floats;
#if defined(__x86_64__)
  static constexpr size_t kLanes = 4, kVectors = 2;  // It has half as many registers.
#else
  static constexpr size_t kLanes = 4, kVectors = 4;
#endif
  static void spread(Words& to, const uint32_t* word) { to = Words{} + *word; }
  static void add_products(Sums& sums, const Words& a, const Words& b) { sums += Floats(a) * Floats(b); }
};

__attribute__((flatten)) void portable(const uint32_t* rows, const uint32_t* panels, size_t words, float* out,
                                       size_t stride) {
  for (size_t first = 0; first < kPanel; first += Float32::kLanes * Float32::kVectors) {
    multiply_tile<Float32>(rows, panels + first, words, out + first, stride);
  }
}

// VDPBF16PS: the upper halves and then the lower, with denormal inputs and results taken as zero.
struct EmulatedBfloat16 : WideShape {
  using Sums = Floats;
  static float flushed(float value) { return std::fabs(value) < FLT_MIN ? 0 : value; }
  __attribute__((noinline)) static void add_products(Sums& sums, const Words& a, const Words& b) {
    const Floats halves[2][2] = {{Floats(a >> 16 << 16), Floats(b >> 16 << 16)}, {Floats(a << 16), Floats(b << 16)}};
    for (const auto& half : halves) {
      for (size_t i = 0; i < kLanes; ++i) sums[i] = flushed(sums[i] + flushed(half[0][i]) * flushed(half[1][i]));
    }
  }
};

// VPDPWSSD.
struct EmulatedInt16 : WideShape {
  using Sums = Integers;
  __attribute__((noinline)) static void add_products(Sums& sums, const Words& a, const Words& b) {
    sums += (Integers(a) >> 16) * (Integers(b) >> 16) + (Integers(a << 16) >> 16) * (Integers(b << 16) >> 16);
  }
};

}  // namespace

const std::vector<Screen>& screens() {
  static const std::vector<Screen> all = [] {
    std::vector<Screen> found{
        {"portable-float32", Precision::kFloat32, kPanel, portable},
        {"emulated-bfloat16", Precision::kBfloat16, 64, multiply_tile<EmulatedBfloat16>},
        {"emulated-int16", Precision::kInt16, 64, multiply_tile<EmulatedInt16>},
    };
    add_x86_screens(found);
    return found;
  }();
  return all;
}

}  // namespace stoker
