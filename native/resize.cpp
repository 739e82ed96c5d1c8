#include "resize.h"

#include <algorithm>
#include <cmath>

namespace stoker {
namespace {

bool only_crops(const Axis& axis) {
  return axis.length == axis.resized && axis.first >= 0 && axis.first + axis.count <= axis.resized &&
         axis.start + axis.first >= 0 && axis.start + axis.first + axis.count <= axis.size;
}

}  // namespace

Taps::Taps(const Axis& axis, bool antialias) : starts(axis.count) {
  const double scale = double(axis.length) / axis.resized, reach = antialias ? std::max(scale, 1.0) : 1.0;
  width = 2 * size_t(std::ceil(reach));
  weights.resize(axis.count * width);
  std::vector<double> sums(width);
  bool any = false;
  for (int64_t pixel = 0; pixel < axis.count; ++pixel) {
    starts[pixel] = pixel ? starts[pixel - 1] : 0;
    const int64_t at = axis.first + pixel;
    if (at < 0 || at >= axis.resized) continue;
    const double center = (at + 0.5) * scale - 0.5;
    const int64_t low = std::max<int64_t>(int64_t(std::floor(center - reach)) + 1, 0);
    const int64_t high = std::min({int64_t(std::ceil(center + reach)), low + int64_t(width), axis.length});
    const int64_t from = std::max(low, -axis.start), to = std::min(high, axis.size - axis.start);
    if (from >= to) continue;
    if (!any) begin = axis.start + from, any = true;
    end = axis.start + to;
    starts[pixel] = axis.start + from - begin;
    double total = 0;
    for (int64_t tap = low; tap < high; ++tap) sums[tap - low] = total += reach - std::abs(tap - center);
    // Rounding the running sum makes the weights add up to exactly one, however many they are.
    const double unit = (1 << kWeightBits) / total;
    const auto upto = [&](int64_t tap) { return tap < low ? 0 : int(sums[tap - low] * unit + 0.5); };
    for (int64_t tap = from; tap < to; ++tap) weights[pixel * width + tap - from] = upto(tap) - upto(tap - 1);
  }
}

RowFilter::RowFilter(const Taps& taps, size_t channels, bool flip) : channels(channels), pairs(taps.width / 2) {
  const size_t count = taps.starts.size();
  offsets.resize((count + kPixelGroup - 1) / kPixelGroup * kPixelGroup);
  weights.resize(offsets.size() * pairs * 8);
  for (size_t pixel = 0; pixel < count; ++pixel) {
    const size_t source = flip ? count - 1 - pixel : pixel;
    offsets[pixel] = taps.starts[source] * channels;
    for (size_t pair = 0; pair < pairs; ++pair) {
      int16_t* to = &weights[place(pixel, pair)];
      for (size_t k = 0; k < 8; ++k) to[k] = taps.weights[source * taps.width + 2 * pair + k % 2];
    }
  }
}

void blend_rows_portable(const uint8_t* const* rows, const int16_t* weights, size_t taps, size_t count, int16_t* out) {
  constexpr int kShift = kWeightBits - kFractionBits;
  constexpr size_t kRun = 256;  // In runs, so that compilers vectorize the inner loops.
  for (size_t at = 0; at < count; at += kRun) {
    const size_t run = std::min(kRun, count - at);
    int32_t sums[kRun];
    std::fill_n(sums, run, 1 << (kShift - 1));
    for (size_t tap = 0; tap < taps; ++tap) {
      for (size_t i = 0; i < run; ++i) sums[i] += rows[tap][at + i] * weights[tap];
    }
    for (size_t i = 0; i < run; ++i) out[at + i] = sums[i] >> kShift;
  }
}

void filter_row_portable(const int16_t* row, const RowFilter& filter, uint8_t* out) {
  constexpr int kShift = kWeightBits + kFractionBits;
  const size_t channels = filter.channels, pairs = filter.pairs, count = filter.offsets.size();
  for (size_t pixel = 0; pixel < count; ++pixel) {
    const int16_t *values = row + filter.offsets[pixel], *weights = &filter.weights[filter.place(pixel, 0)];
    for (size_t channel = 0; channel < channels; ++channel) {
      int32_t sum = 1 << (kShift - 1);
      for (size_t pair = 0; pair < pairs; ++pair) {
        const int16_t *value = values + 2 * pair * channels + channel, *weight = weights + 8 * kPixelGroup * pair;
        sum += value[0] * weight[0] + value[channels] * weight[1];
      }
      *out++ = sum >> kShift;
    }
  }
}

const std::vector<ResizeKernel>& resize_kernels() {
  static const std::vector<ResizeKernel> kernels = [] {
    std::vector<ResizeKernel> found{{"portable", blend_rows_portable, filter_row_portable}};
    add_x86_resize_kernels(found);
    return found;
  }();
  return kernels;
}

void Resizer::run(const std::function<const uint8_t*(int64_t)>& row, uint8_t* out, const ResizeKernel& kernel) const {
  const size_t height = geometry_.rows.count, stride = geometry_.columns.count * channels_;
  const auto target = [&](size_t y) { return out + (geometry_.rows.flip ? height - 1 - y : y) * stride; };
  if (rows.begin == rows.end || columns.begin == columns.end) {
    std::fill_n(out, height * stride, 0);
    return;
  }
  if (only_crops(geometry_.rows) && only_crops(geometry_.columns) && !geometry_.columns.flip) {
    for (size_t y = 0; y < height; ++y) std::memcpy(target(y), row(rows.begin + y), stride);
    return;
  }
  const RowFilter filter(columns, channels_, geometry_.columns.flip);
  const size_t values = (columns.end - columns.begin) * channels_;
  std::vector<const uint8_t*> sources(rows.width);
  std::vector<int16_t> blended(values + columns.width * channels_ + kVectorSlack);
  std::vector<uint8_t> filtered(filter.offsets.size() * channels_ + kVectorSlack);
  for (size_t y = 0; y < height; ++y) {
    const int16_t* weights = &rows.weights[y * rows.width];
    size_t taps = rows.width;
    while (taps > 2 && !weights[taps - 1] && !weights[taps - 2]) taps -= 2;
    const int64_t first = rows.begin + rows.starts[y];
    for (size_t tap = 0; tap < taps; ++tap) sources[tap] = row(std::min<int64_t>(first + tap, rows.end - 1));
    kernel.blend_rows(sources.data(), weights, taps, values, blended.data());
    kernel.filter_row(blended.data(), filter, filtered.data());
    std::memcpy(target(y), filtered.data(), stride);
  }
}

}  // namespace stoker
