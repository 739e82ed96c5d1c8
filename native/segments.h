// Segment ids and positions for packed rows.
#pragma once

#include <algorithm>
#include <numeric>

#include "bytes.h"

namespace stoker {

// Documents end at `ends` among the tokens, and row r holds the tokens from cuts[r] to cuts[r + 1].
// A segment is the part of one document that lies in one row. The rest of a row is zeros.
inline void label_segments(const int64_t* ends, size_t documents, const int64_t* cuts, size_t rows, int64_t width,
                           int32_t* ids, int32_t* positions) {
  const int64_t* const last = ends + documents;
  for (size_t row = 0; row < rows; ++row, ids += width, positions += width) {
    const int64_t used = std::min(cuts[row + 1] - cuts[row], width);
    int64_t at = 0;
    for (int32_t id = 1; at < used; ++id) {
      ends = std::upper_bound(ends, last, cuts[row] + at);
      const int64_t stop = ends == last ? used : std::min(*ends - cuts[row], used);
      std::fill(ids + at, ids + stop, id);
      std::iota(positions + at, positions + stop, 0);
      at = stop;
    }
    std::fill(ids + at, ids + width, 0);
    std::fill(positions + at, positions + width, 0);
  }
}

}  // namespace stoker
