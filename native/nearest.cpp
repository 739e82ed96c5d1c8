// Why the screen never rules out the centre that a float64 search finds.
//
// Take a row and a centre from an origin among the centres. Let their lengths be r and a, in units of the greatest a,
// and p the product of their unit vectors. Their squared distance is r^2 + a^2 - 2 r a p. These errors enter:
//
// 1. Encoding moves a unit vector by at most e, so p by at most 2 e + e^2 (Cauchy-Schwarz). Summing d products in
//    float32, in any order, adds at most g (1 + e)^2, where g = d u / (1 - d u) and u = 2^-24. Integers sum exactly.
// 2. Subtracting the origin is off by 2^-53 of the difference, however far both lie from zero. That, the lengths and
//    the dozen float32 operations of `bound` come to less than kRounding (a^2 + 2 r a (1 + the error of 1)).
// 3. The float64 distance is itself off by up to (d + 3) 2^-53 (r + a)^2. The parts with a are within kRounding, and
//    the part in r^2 is in the row's slack.
// 4. Underflow, in float32 or of a length that is taken as 0, loses less than 1e-30 (1 + r), also in the slack.
//
// So each distance lies in a known interval, and a centre is out only if its interval lies wholly above another's.
// Where the lengths are too great or too small for 2 and 4 to hold, no centre is ruled out.
#include "nearest.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace stoker {
namespace {

// A typedef, since clang ignores a lower alignment in an alias.
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
using Half = uint16_t __attribute__((may_alias));

constexpr double kRounding = 0x1p-19;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr size_t kBlockRows = 4 * kTileRows;
constexpr size_t kOriginCentres = 32;

double product_error(Precision precision, size_t width) {
  const double rounding = 0x1p-23, sum = (width + 2) * 0x1p-24;
  double e = rounding, g = sum / (1 - sum);
  if (precision == Precision::kBfloat16) e = 0x1p-8 + rounding;
  if (precision == Precision::kInt16) e = 0.5 * std::sqrt(width) / kInt16Length + rounding, g = 0;
  return 2 * e + e * e + g * (1 + e) * (1 + e);
}

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

STOKER_ALSO_AVX2 void encode_scaled(Precision precision, const double* __restrict row, const double* __restrict origin,
                                    double factor, size_t width, uint32_t* __restrict words) {
  Half* halves = reinterpret_cast<Half*>(words);
  if (precision == Precision::kFloat32) {
    for (size_t i = 0; i < width; ++i) words[i] = bits_of((row[i] - origin[i]) * factor);
  } else if (precision == Precision::kInt16) {
    // The sum has the nearest integer in its low bits.
    for (size_t i = 0; i < width; ++i) halves[i] = bits_of(float((row[i] - origin[i]) * factor) + 0x1.8p23f);
  } else {
    for (size_t i = 0; i < width; ++i) halves[i] = (bits_of((row[i] - origin[i]) * factor) + 0x8000) >> 16;
  }
}

// Turns a row's products into the low ends of its intervals, and returns the least high end.
STOKER_ALSO_AVX2 float bound(float* products, const float* lengths, const float* low_squares, const float* high_squares,
                             size_t columns, float weight, float error, float* least_low) {
  Floats lows = Floats{} + float(kInfinity), highs = lows;
  for (size_t j = 0; j < columns; j += 8) {
    Floats* at = reinterpret_cast<Floats*>(products + j);
    const Floats length = *reinterpret_cast<const Floats*>(lengths + j), product = *at * weight;
    const Floats low = *reinterpret_cast<const Floats*>(low_squares + j) - length * (product + error);
    const Floats high = *reinterpret_cast<const Floats*>(high_squares + j) - length * (product - error);
    lows = low < lows ? low : lows;
    highs = high < highs ? high : highs;
    *at = low;
  }
  *reinterpret_cast<Floats*>(least_low) = lows;
  float least = highs[0];
  for (int lane = 1; lane < 8; ++lane) least = std::min(least, float(highs[lane]));
  return least;
}

template <class Number>
std::pair<Number, int32_t> settle(Number (*distance)(const double*, const double*, size_t), const double* row,
                                  Matrix centres, const std::vector<int32_t>& candidates) {
  std::pair<Number, int32_t> best{kInfinity, INT32_MAX};
  for (int32_t j : candidates) best = std::min(best, {distance(row, centres[j], centres.width), j});
  return best;
}

}  // namespace

// Writes the unit vector from the origin towards `row`, and returns the distance.
double Nearest::encode(const double* row, uint32_t* words) const {
  const double square = squared_distance(row, origin_.data(), centres_.width), length = std::sqrt(square);
  if (!std::isfinite(square) || square < kLeastSquare) {
    std::fill_n(words, words_, 0);
    return std::isfinite(square) ? 0 : kInfinity;
  }
  words[words_ - 1] = 0;
  const double unit = screen_.precision == Precision::kInt16 ? kInt16Length : 1;
  encode_scaled(screen_.precision, row, origin_.data(), unit / length, centres_.width, words);
  return length;
}

void Nearest::aim(Matrix centres) {
  centres_ = centres;
  words_ = screen_.precision == Precision::kFloat32 ? centres.width : (centres.width + 1) / 2;
  columns_ = (centres.rows + screen_.columns - 1) / screen_.columns * screen_.columns;
  storage_.resize(columns_ * words_ + 16);
  panels_ = storage_.data() + -reinterpret_cast<uintptr_t>(storage_.data()) % 64 / 4;

  // Any origin is right. One near the centres makes the intervals narrow.
  const size_t sampled = std::min(centres.rows, kOriginCentres);
  const double share = 1.0 / sampled;
  origin_.assign(centres.width, 0);
  for (size_t j = 0; j < sampled; ++j) {
    const double* centre = centres[j * centres.rows / sampled];
    for (size_t i = 0; i < centres.width; ++i) origin_[i] += centre[i] * share;
  }

  std::vector<double> lengths(columns_);
  team.run(columns_ / kPanel, 0.8 * columns_ * centres.width, [&](size_t panel, size_t member) {
    std::vector<uint32_t>& encoded = scratch_[member].rows;
    encoded.assign(kPanel * words_, 0);
    for (size_t j = panel * kPanel; j < std::min(centres.rows, (panel + 1) * kPanel); ++j) {
      lengths[j] = encode(centres[j], &encoded[j % kPanel * words_]);
    }
    uint32_t* out = panels_ + panel * kPanel * words_;
    for (size_t word = 0; word < words_; ++word) {
      for (size_t j = 0; j < kPanel; ++j) *out++ = encoded[j * words_ + word];
    }
  });

  scale_ = *std::max_element(lengths.begin(), lengths.end());
  lengths_.assign(columns_, 0);
  low_squares_.assign(columns_, kInfinity);
  high_squares_.assign(columns_, kInfinity);
  for (size_t j = 0; j < centres.rows; ++j) {
    const double length = lengths[j] / scale_;
    lengths_[j] = length;
    low_squares_[j] = length * length * (1 - kRounding);
    high_squares_[j] = length * length * (1 + kRounding);
  }
}

void Nearest::screen_rows(Matrix rows, const std::function<void(size_t, const Bounds&, Scratch&)>& visit) {
  const double error = product_error(screen_.precision, rows.width) * (1 + kRounding) + kRounding;
  const double unit = screen_.precision == Precision::kInt16 ? kInt16Length * kInt16Length : 1;
  const bool in_range = scale_ > 1e-100 && scale_ < 1e100;
  // A few rows make smaller blocks, so that every thread has one.
  const size_t block = std::clamp(rows.rows / team.size() / kTileRows * kTileRows, kTileRows, kBlockRows);
  const double nanoseconds = rows.rows * (columns_ * (0.02 * words_ + 0.3) + rows.width);
  team.run((rows.rows + block - 1) / block, nanoseconds, [&](size_t task, size_t member) {
    Scratch& scratch = scratch_[member];
    scratch.rows.resize(block * words_);
    scratch.products.resize(block * columns_);
    const size_t first = task * block, count = std::min(block, rows.rows - first);
    double lengths[kBlockRows];
    for (size_t i = 0; i < count; ++i) lengths[i] = encode(rows[first + i], &scratch.rows[i * words_]) / scale_;
    std::fill(scratch.rows.begin() + count * words_, scratch.rows.end(), 0);
    for (size_t j = 0; j < columns_; j += screen_.columns) {
      for (size_t i = 0; i < count; i += kTileRows) {
        float* out = &scratch.products[i * columns_ + j];
        screen_.tile(&scratch.rows[i * words_], panels_ + j * words_, words_, out, columns_);
      }
    }
    for (size_t i = 0; i < count; ++i) {
      Bounds bounds{};
      if (const double r = lengths[i]; in_range && r < 1e15) {
        float* products = &scratch.products[i * columns_];
        bounds.least_high = bound(products, lengths_.data(), low_squares_.data(), high_squares_.data(), columns_,
                                  2 * r / unit, 2 * r * error, bounds.least_low);
        bounds.lows = products;
        bounds.length = r;
        bounds.slack = (rows.width + 8) * 0x1p-51 * r * r + 1e-28 * (1 + r);
      }
      visit(first + i, bounds, scratch);
    }
  });
}

void Nearest::search(Matrix rows, int32_t* labels, double* distances) {
  screen_rows(rows, [&](size_t i, const Bounds& bounds, Scratch& scratch) {
    std::vector<int32_t>& candidates = scratch.candidates;
    candidates.clear();
    if (bounds.lows) {
      const double limit = bounds.least_high + 2 * bounds.slack;
      for (size_t lane = 0; lane < 8; ++lane) {
        if (bounds.least_low[lane] > limit) continue;
        for (size_t j = lane; j < centres_.rows; j += 8) {
          if (bounds.lows[j] <= limit) candidates.push_back(j);
        }
      }
    } else if (std::all_of(rows[i], rows[i + 1], [](double value) { return std::isfinite(value); })) {
      candidates.resize(centres_.rows);
      std::iota(candidates.begin(), candidates.end(), 0);
    }
    auto [distance, label] = settle(squared_distance, rows[i], centres_, candidates);
    if (candidates.size() > 1 && (distance < kLeastSquare || distance == kInfinity)) {
      label = settle(wide_squared_distance, rows[i], centres_, candidates).second;
    }
    labels[i] = candidates.empty() ? -1 : label;
    distances[i] = distance;
  });
}

std::vector<Nearest::Pair> Nearest::within(Matrix rows, const double* limits) {
  std::vector<std::vector<Pair>> found(rows.rows);
  screen_rows(rows, [&](size_t i, const Bounds& bounds, Scratch&) {
    const double base = bounds.length * bounds.length - bounds.slack, unit = scale_ * scale_;
    for (size_t j = 0; j < centres_.rows; ++j) {
      if (bounds.lows && (base + bounds.lows[j]) * unit > limits[j]) continue;
      const double distance = squared_distance(rows[i], centres_[j], rows.width);
      if (distance < limits[j]) found[i].push_back({int64_t(i), int64_t(j), distance});
    }
  });
  std::vector<Pair> pairs;
  for (const std::vector<Pair>& some : found) pairs.insert(pairs.end(), some.begin(), some.end());
  return pairs;
}

}  // namespace stoker
