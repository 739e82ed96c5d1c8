// Screens: quick, inexact products of unit vectors, which rule out most centres before any distance is taken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace stoker {

// How a unit vector is held in 32-bit words: one value in each, or two.
enum class Precision { kFloat32, kInt16, kBfloat16 };

// The length of a unit vector in kInt16. By Cauchy-Schwarz no sum of products then leaves 32 bits.
constexpr double kInt16Length = 32000;
constexpr size_t kTileRows = 6;
// Centres lie in panels of this many: the first word of each, then the second of each, and so on.
constexpr size_t kPanel = 16;

struct Screen {
  const char* name;
  Precision precision;
  size_t columns;  // of a tile; a multiple of kPanel
  // The products of kTileRows rows of `words` words with `columns` centres. Rows of `out` are `stride` apart.
  void (*tile)(const uint32_t* rows, const uint32_t* panels, size_t words, float* out, size_t stride);
};

// The screens that this CPU can run. The first is portable.
const std::vector<Screen>& screens();
void add_x86_screens(std::vector<Screen>& found);

// The shape of the AVX-512 screens, which their emulations share.
struct WideShape {
  using Words = uint32_t __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(64)));
  using Integers = int32_t __attribute__((vector_size(64)));
  static constexpr size_t kLanes = 16, kVectors = 4;
  static void spread(Words& to, const uint32_t* word) { to = Words{} + *word; }
};

// Every screen is this loop around one instruction. Call it from a function marked `flatten`, which compiles it for
// that function's target. Vectors go by reference, since how they pass by value depends on the target.
template <class Ops>
inline void multiply_tile(const uint32_t* rows, const uint32_t* panels, size_t words, float* out, size_t stride) {
  typename Ops::Sums sums[kTileRows][Ops::kVectors] = {};
  for (size_t word = 0; word < words; ++word) {
    typename Ops::Words centres[Ops::kVectors], row;
#pragma GCC unroll 4
    for (size_t v = 0; v < Ops::kVectors; ++v) {
      typedef typename Ops::Words Unaligned __attribute__((aligned(4), may_alias));
      const size_t column = v * Ops::kLanes;
      const uint32_t* line = panels + (column / kPanel * words + word) * kPanel;
      centres[v] = *reinterpret_cast<const Unaligned*>(line + column % kPanel);
    }
#pragma GCC unroll 6
    for (size_t r = 0; r < kTileRows; ++r) {
      Ops::spread(row, rows + r * words + word);
#pragma GCC unroll 4
      for (size_t v = 0; v < Ops::kVectors; ++v) Ops::add_products(sums[r][v], row, centres[v]);
    }
  }
#pragma GCC unroll 6
  for (size_t r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
    for (size_t v = 0; v < Ops::kVectors; ++v) {
      const auto floats = __builtin_convertvector(sums[r][v], typename Ops::Floats);
      std::memcpy(out + r * stride + v * Ops::kLanes, &floats, sizeof floats);
    }
  }
}

}  // namespace stoker
