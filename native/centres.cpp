// Built with -ffp-contract=off, since a fused multiply-add rounds differently.
#include "centres.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace stoker {
namespace {

// A typedef, since clang ignores a lower alignment in an alias.
typedef double Doubles __attribute__((vector_size(32), aligned(8), may_alias));
constexpr size_t kRowsInTask = 16, kCentresInTask = 32;

STOKER_ALSO_AVX2 double block_distance(const double* a, const double* b, size_t width) {
  Doubles low{}, high{};
  size_t i = 0;
  for (; i + 8 <= width; i += 8) {
    const Doubles *x = reinterpret_cast<const Doubles*>(a + i), *y = reinterpret_cast<const Doubles*>(b + i);
    const Doubles first = x[0] - y[0], second = x[1] - y[1];
    low += first * first;
    high += second * second;
  }
  double sum = ((low[0] + low[1]) + (low[2] + low[3])) + ((high[0] + high[1]) + (high[2] + high[3]));
  for (; i < width; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return sum;
}

STOKER_ALSO_AVX2 void add_offset(const double* row, const double* centre, size_t width, double* __restrict offset) {
  for (size_t i = 0; i < width; ++i) offset[i] += row[i] - centre[i];
}

STOKER_ALSO_AVX2 bool move_centre(double* __restrict centre, double* __restrict offset, size_t width, double divisor) {
  int64_t overflows = 0;
  for (size_t i = 0; i < width; ++i) {
    centre[i] += offset[i] / divisor;
    offset[i] = 0;
    overflows += centre[i] - centre[i] != 0;
  }
  return !overflows;
}

size_t tasks_for(size_t count, size_t each) { return (count + each - 1) / each; }

}  // namespace

double squared_distance(const double* a, const double* b, size_t width) {
  if (width <= 128) return block_distance(a, b, width);
  const size_t half = width / 16 * 8;
  return squared_distance(a, b, half) + squared_distance(a + half, b + half, width - half);
}

long double wide_squared_distance(const double* a, const double* b, size_t width) {
  long double sum = 0;
  for (size_t i = 0; i < width; ++i) {
    const long double difference = static_cast<long double>(a[i]) - b[i];
    sum += difference * difference;
  }
  return sum;
}

void all_distances(Team& team, Matrix rows, Matrix centres, Matrix out) {
  team.run(tasks_for(rows.rows, kRowsInTask), 0.2 * rows.rows * centres.rows * rows.width, [&](size_t task, size_t) {
    for (size_t j = 0; j < centres.rows; ++j) {
      for (size_t i = task * kRowsInTask; i < std::min(rows.rows, (task + 1) * kRowsInTask); ++i) {
        const double square = squared_distance(rows[i], centres[j], rows.width);
        const bool in_range = square >= kLeastSquare && std::isfinite(square);
        out[i][j] = in_range ? std::sqrt(square) : std::sqrt(wide_squared_distance(rows[i], centres[j], rows.width));
      }
    }
  });
}

void add_offsets(Team& team, Matrix rows, const int32_t* labels, Matrix centres, Matrix offsets) {
  // A task owns its centres, and takes their rows in order.
  const size_t tasks = std::min(centres.rows, 4 * team.size());
  team.run(tasks, 0.5 * rows.rows * rows.width, [&](size_t task, size_t) {
    const size_t first = centres.rows * task / tasks, count = centres.rows * (task + 1) / tasks - first;
    for (size_t i = 0; i < rows.rows; ++i) {
      if (labels[i] - first < count) add_offset(rows[i], centres[labels[i]], rows.width, offsets[labels[i]]);
    }
  });
}

bool move_centres(Team& team, Matrix centres, Matrix offsets, const int64_t* divisors) {
  std::atomic<bool> finite = true;
  team.run(tasks_for(centres.rows, kCentresInTask), 0.5 * centres.rows * centres.width, [&](size_t task, size_t) {
    for (size_t j = task * kCentresInTask; j < std::min(centres.rows, (task + 1) * kCentresInTask); ++j) {
      if (divisors[j] && !move_centre(centres[j], offsets[j], centres.width, divisors[j])) finite = false;
    }
  });
  return finite;
}

}  // namespace stoker
