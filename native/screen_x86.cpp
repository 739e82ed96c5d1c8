// Screens for x86-64. They are compiled for their own target and offered only where they run.
#include "screen.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define VNNI __attribute__((target("avx512f,avx512vnni")))
#define BF16 __attribute__((target("avx512f,avx512bf16")))
#define FLAT __attribute__((flatten))

namespace stoker {
namespace {

struct Avx2Int16 {
  using Words = uint32_t __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));
  using Sums = int32_t __attribute__((vector_size(32)));
  static constexpr size_t kLanes = 8, kVectors = 2;
  // The float broadcast is a plain load, where the integer one takes an arithmetic unit on AMD's cores.
  AVX2 static void spread(Words& to, const uint32_t* word) { asm("vbroadcastss %1, %0" : "=x"(to) : "m"(*word)); }
  // The tile needs all sixteen registers. Given intrinsics, the compiler multiplies ahead and spills the sums.
  AVX2 static void add_products(Sums& sums, const Words& a, const Words& b) {
    Sums products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  }
};

struct Avx512 : WideShape {
  __attribute__((target("avx512f"))) static void spread(Words& to, const uint32_t* word) {
    to = Words(_mm512_set1_epi32(*word));
  }
};

struct Avx512Int16 : Avx512 {
  using Sums = Integers;
  VNNI static void add_products(Sums& sums, const Words& a, const Words& b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

struct Avx512Bfloat16 : Avx512 {
  using Sums = Floats;
  BF16 static void add_products(Sums& sums, const Words& a, const Words& b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

AVX2 FLAT void avx2_int16(const uint32_t* rows, const uint32_t* panels, size_t words, float* out, size_t stride) {
  multiply_tile<Avx2Int16>(rows, panels, words, out, stride);
}

VNNI FLAT void avx512_int16(const uint32_t* rows, const uint32_t* panels, size_t words, float* out, size_t stride) {
  multiply_tile<Avx512Int16>(rows, panels, words, out, stride);
}

BF16 FLAT void avx512_bfloat16(const uint32_t* rows, const uint32_t* panels, size_t words, float* out, size_t stride) {
  multiply_tile<Avx512Bfloat16>(rows, panels, words, out, stride);
}

}  // namespace

void add_x86_screens(std::vector<Screen>& found) {
  if (__builtin_cpu_supports("avx2")) found.push_back({"avx2-int16", Precision::kInt16, 16, avx2_int16});
  if (!__builtin_cpu_supports("avx512f")) return;
  if (__builtin_cpu_supports("avx512vnni")) found.push_back({"avx512-int16", Precision::kInt16, 64, avx512_int16});
  if (__builtin_cpu_supports("avx512bf16")) {
    found.push_back({"avx512-bfloat16", Precision::kBfloat16, 64, avx512_bfloat16});
  }
}

}  // namespace stoker
#else
void stoker::add_x86_screens(std::vector<Screen>&) {}
#endif
