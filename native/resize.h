// Bilinear resizing of 8-bit images, a row at a time, with the fastest kernel that this CPU can run.
#pragma once

#include <functional>
#include <vector>

#include "bytes.h"

namespace stoker {

// What becomes of one axis of an image that has `size` pixels along it. `length` pixels from `start` are resized to
// `resized`, of which `count` from `first` are kept, and reversed if `flip`. What lies outside either image is black.
struct Axis {
  int64_t size, start, length, resized, first, count, flip;
};

struct Geometry {
  Axis rows, columns;
};

// Weights have 14 bits. Between the two passes a value keeps 7 bits of fraction, so that it is in effect rounded once.
constexpr int kWeightBits = 14, kFractionBits = 7;
// Kernels work on whole vectors, and on this many pixels at once.
constexpr size_t kVectorSlack = 64, kPixelGroup = 8;

// For each pixel of the result, `width` weights of neighbouring pixels of the source. They are in order, not flipped.
struct Taps {
  Taps(const Axis& axis, bool antialias);

  size_t width;                // even
  int64_t begin = 0, end = 0;  // the pixels of the source that count
  std::vector<int32_t> starts;  // from `begin`
  std::vector<int16_t> weights;
};

// The horizontal taps as kernels read them: flipped if need be, and filled up to whole groups of pixels.
struct RowFilter {
  RowFilter(const Taps& taps, size_t channels, bool flip);

  size_t channels, pairs;
  std::vector<size_t> offsets;  // of each pixel's first tap, in values
  // By group, then by pair of taps, then by pixel in the order 0 4 1 5 2 6 3 7: the two weights, four times over.
  std::vector<int16_t> weights;
  size_t place(size_t pixel, size_t pair) const {
    return 8 * ((pixel / kPixelGroup * pairs + pair) * kPixelGroup + pixel % 4 * 2 + pixel / 4 % 2);
  }
};

// All kernels give the same bytes.
struct ResizeKernel {
  const char* name;
  // Blends `count` values of an even number of rows. It reads and writes no more than that.
  void (*blend_rows)(const uint8_t* const* rows, const int16_t* weights, size_t taps, size_t count, int16_t* out);
  // It may read and write kVectorSlack values past the ends.
  void (*filter_row)(const int16_t* row, const RowFilter& filter, uint8_t* out);
};

// The kernels that this CPU supports, slowest first. The first is portable.
const std::vector<ResizeKernel>& resize_kernels();
void add_x86_resize_kernels(std::vector<ResizeKernel>& kernels);
void blend_rows_portable(const uint8_t* const* rows, const int16_t* weights, size_t taps, size_t count, int16_t* out);
void filter_row_portable(const int16_t* row, const RowFilter& filter, uint8_t* out);

class Resizer {
 public:
  Resizer(const Geometry& geometry, size_t channels, bool antialias)
      : rows(geometry.rows, antialias), columns(geometry.columns, antialias), geometry_(geometry), channels_(channels) {}

  // `row(y)` gives that row of the source from `columns.begin` on. It is never asked to go back by `rows.width` rows.
  void run(const std::function<const uint8_t*(int64_t)>& row, uint8_t* out, const ResizeKernel& kernel) const;

  const Taps rows, columns;

 private:
  const Geometry geometry_;
  const size_t channels_;
};

}  // namespace stoker
