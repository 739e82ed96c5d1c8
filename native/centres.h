// The float64 arithmetic of k-means. Every sum has a fixed order, so no result depends on the CPU or the threads.
#pragma once

#include <cstdint>

#include "team.h"

// Compiles a plain loop for AVX2 as well, and lets the loader choose.
#if defined(__x86_64__) && defined(__GLIBC__)
#define STOKER_ALSO_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define STOKER_ALSO_AVX2
#endif

namespace stoker {

struct Matrix {
  double* values;
  size_t rows, width;
  double* operator[](size_t row) const { return values + row * width; }
};

// A squared distance below this may have lost digits to underflow.
constexpr double kLeastSquare = 1e-280;

// Summed in the order of NumPy's `((a - b) ** 2).sum()`, so that even a tie within rounding falls the same way.
double squared_distance(const double* a, const double* b, size_t width);
// For squares that overflow or underflow a double.
long double wide_squared_distance(const double* a, const double* b, size_t width);

// The Euclidean distance from each row to each centre.
void all_distances(Team& team, Matrix rows, Matrix centres, Matrix out);
// Adds each row, less its centre, to that centre's offset. Far from the origin, plain sums would lose the digits.
void add_offsets(Team& team, Matrix rows, const int32_t* labels, Matrix centres, Matrix offsets);
// Moves each centre by its offset over its divisor, unless that is 0, and clears the offset. False on overflow.
bool move_centres(Team& team, Matrix centres, Matrix offsets, const int64_t* divisors);

}  // namespace stoker
