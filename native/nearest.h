// Finds nearest centres: a screen bounds every distance, and those that it cannot rule out are taken in float64.
#pragma once

#include <functional>

#include "centres.h"
#include "screen.h"

namespace stoker {

// The error bounds hold up to here.
constexpr size_t kWidestRow = size_t(1) << 22;

class Nearest {
 public:
  Nearest(const Screen& screen, size_t threads) : team(threads), screen_(screen), scratch_(threads) {}

  // The centres must outlive the searches, and stay as they are.
  void aim(Matrix centres);
  // Each row's nearest centre, the first of equals, and its squared distance. A row that is not finite gets -1.
  void search(Matrix rows, int32_t* labels, double* distances);

  struct Pair {
    int64_t row, centre;
    double distance;
  };
  // The pairs whose squared distance is below their centre's limit, in order.
  std::vector<Pair> within(Matrix rows, const double* limits);

  Team team;

 private:
  struct Scratch {
    std::vector<uint32_t> rows;
    std::vector<float> products;
    std::vector<int32_t> candidates;
  };
  // What the screen says of a row: in units of scale_ squared, its squared distance to centre j is at least
  // length squared + lows[j] - slack, and the least of all is at most length squared + least_high + slack.
  struct Bounds {
    const float* lows;  // null if the screen does not apply
    double length, slack;
    float least_high;
    float least_low[8];  // of the centres with each remainder by 8
  };

  double encode(const double* row, uint32_t* words) const;
  void screen_rows(Matrix rows, const std::function<void(size_t row, const Bounds&, Scratch&)>& visit);

  const Screen& screen_;
  std::vector<Scratch> scratch_;  // for each member of the team
  Matrix centres_{};
  size_t words_ = 0, columns_ = 0;  // of an encoded row; the centres, rounded up to whole tiles
  std::vector<double> origin_;
  std::vector<uint32_t> storage_;
  uint32_t* panels_ = nullptr;  // in storage_, on a cache line
  double scale_ = 0;            // the greatest distance from origin_ to a centre
  std::vector<float> lengths_, low_squares_, high_squares_;
};

}  // namespace stoker
