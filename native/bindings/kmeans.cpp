// The loops of k-means, on one team of threads.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "common.h"
#include "nearest.h"

namespace stoker {
namespace {

using Input = nb::ndarray<const double, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<double, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using Column = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Array>
Matrix matrix(const Array& array, size_t rows, size_t width) {
  require(array.shape(0) == rows && array.shape(1) == width, "the shapes do not match");
  return {const_cast<double*>(array.data()), rows, width};
}

// For one caller at a time.
class Searcher {
 public:
  Searcher(const std::string& screen, size_t threads) : nearest_(named(screen), std::max<size_t>(threads, 1)) {}

  void aim(Input centres) {
    require(0 < centres.shape(0) && centres.shape(0) < INT32_MAX, "there must be centres");
    require(0 < centres.shape(1) && centres.shape(1) <= kWidestRow, "the width is out of range");
    held_ = centres;
    centres_ = matrix(centres, centres.shape(0), centres.shape(1));
    encoded_ = false;
  }

  void search(Input rows, Column<int32_t> labels, Column<double> distances) {
    const Matrix from = rows_of(rows);
    require(labels.size() == from.rows && distances.size() == from.rows, "one of each for each row");
    without_gil([&] { encoded().search(from, labels.data(), distances.data()); });
  }

  nb::bytes within(Input rows, Column<const double> limits) {
    const Matrix from = rows_of(rows);
    require(limits.size() == centres_.rows, "one limit for each centre");
    std::vector<Nearest::Pair> pairs;
    without_gil([&] { pairs = encoded().within(from, limits.data()); });
    return nb::bytes(pairs.data(), pairs.size() * sizeof(Nearest::Pair));
  }

  void distances(Input rows, Output out) {
    const Matrix from = rows_of(rows), to = matrix(out, from.rows, centres_.rows);
    without_gil([&] { all_distances(nearest_.team, from, centres_, to); });
  }

  void add(Input rows, Column<const int32_t> labels, Output offsets) {
    const Matrix from = rows_of(rows), to = matrix(offsets, centres_.rows, centres_.width);
    require(labels.size() == from.rows, "one label for each row");
    without_gil([&] { add_offsets(nearest_.team, from, labels.data(), centres_, to); });
  }

  bool move(Output centres, Output offsets, Column<const int64_t> divisors) {
    const Matrix moved = matrix(centres, divisors.size(), centres.shape(1));
    const Matrix by = matrix(offsets, moved.rows, moved.width);
    bool finite = false;
    encoded_ = false;
    without_gil([&] { finite = move_centres(nearest_.team, moved, by, divisors.data()); });
    return finite;
  }

 private:
  static const Screen& named(const std::string& name) {
    const auto found = std::find_if(screens().begin(), screens().end(), [&](auto& each) { return name == each.name; });
    require(found != screens().end(), "no such screen");
    return *found;
  }

  Matrix rows_of(const Input& rows) const {
    require(held_.is_valid(), "aim comes first");
    return matrix(rows, rows.shape(0), centres_.width);
  }

  // Encoding waits for a search, with which it shares one release of the GIL.
  Nearest& encoded() {
    if (!encoded_) nearest_.aim(centres_);
    encoded_ = true;
    return nearest_;
  }

  Nearest nearest_;
  Input held_;
  Matrix centres_{};
  bool encoded_ = false;
};

}  // namespace

void bind_kmeans(nb::module_& module) {
  const auto in_place = nb::arg().noconvert();
  module.attr("WIDEST_ROW") = kWidestRow;
  module.def("screens", [] {
    std::vector<std::string> names;
    for (const Screen& screen : screens()) names.push_back(screen.name);
    return names;
  });
  nb::class_<Searcher>(module, "Searcher")
      .def(nb::init<const std::string&, size_t>())
      .def("aim", &Searcher::aim, in_place)
      .def("search", &Searcher::search, nb::arg(), in_place, in_place)
      .def("within", &Searcher::within)
      .def("distances", &Searcher::distances, nb::arg(), in_place)
      .def("add", &Searcher::add, nb::arg(), nb::arg(), in_place)
      .def("move", &Searcher::move, in_place, in_place, nb::arg());
}

}  // namespace stoker
