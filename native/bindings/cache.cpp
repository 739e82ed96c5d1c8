// Packing, writing and reading the records of a cache. Each call releases the GIL at most once.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "cached.h"
#include "common.h"

namespace stoker {
namespace {

std::string path_of(const nb::bytes& path) { return {path.c_str(), path.size()}; }

struct SegmentHandle {
  SegmentHandle(const nb::bytes& records, size_t records_mapped, const nb::bytes& ends, size_t ends_mapped,
                uint32_t salt)
      : segment{{path_of(records), records_mapped}, {path_of(ends), ends_mapped}, salt} {}
  SegmentHandle(nb::handle records, nb::handle ends, uint32_t salt)
      : views(viewed(records, ends)), segment{Extent(views[0].bytes()), Extent(views[1].bytes()), salt} {}

  static std::vector<View> viewed(nb::handle records, nb::handle ends) {
    std::vector<View> views;
    views.reserve(2);
    views.emplace_back(records);
    views.emplace_back(ends);
    return views;
  }

  std::vector<View> views;
  CachedSegment segment;
};

void pack(const std::vector<std::pair<nb::object, nb::object>>& columns, size_t count, uint32_t salt, int64_t first,
          nb::handle out) {
  require(count > 0, "there must be a row");
  const View target(out, true);
  std::vector<View> views;
  views.reserve(2 * columns.size());
  std::vector<Field> fields;
  size_t total = 4 * count;
  for (const auto& [values, offsets] : columns) {
    const Bytes bytes = views.emplace_back(values).bytes();
    total += bytes.size;
    if (offsets.is_none()) {
      require(bytes.size % count == 0, "the rows of a column must be of one size");
      fields.push_back({bytes, int64_t(bytes.size / count), nullptr});
      continue;
    }
    const View& view = views.emplace_back(offsets);
    const int64_t* at = view.as<int64_t>();
    require(view.count<int64_t>() == count + 1 && !at[0] && size_t(at[count]) == bytes.size &&
                std::is_sorted(at, at + count + 1),
            "offsets out of range");
    fields.push_back({bytes, kVaries, at});
    total += 8 * count;
  }
  require(total == target.bytes().size, "records do not fill the buffer");
  const auto fill = [&] { pack_records(fields, count, salt, first, target.as<uint8_t>()); };
  total < kWorthReleasing ? fill() : without_gil(fill);
}

nb::tuple unpack(nb::tuple segments, nb::handle runs, nb::handle tags, const std::vector<int64_t>& widths,
                 PoolHandle& pool, uint64_t room) {
  const View table(runs), rows(tags);
  require(table.count<Run>() == segments.size(), "one segment is needed for each run");
  require(std::all_of(widths.begin(), widths.end(), [](int64_t width) { return width >= kVaries; }), "bad width");
  const Run *first = table.as<Run>(), *last = first + table.count<Run>(), *run = last;
  const CachedSegment* segment = nullptr;
  std::vector<WantedRecord> wanted;
  wanted.reserve(rows.count<Tag>());
  for (size_t row = 0; row < rows.count<Tag>(); ++row) {
    const int64_t position = rows.as<Tag>()[row].ordinal;
    if (run == last || position < run->start || position >= run->stop) {
      run = std::partition_point(first, last, [&](const Run& other) { return other.stop <= position; });
      if (run == last || position < run->start) return nb::make_tuple(nb::list(), kAbsent, row);
      segment = &nb::cast<const SegmentHandle&>(segments[run - first]).segment;
    }
    wanted.push_back({segment, position + run->shift, row});
  }
  std::vector<Buffer> buffers;
  Unreadable found;
  without_gil([&] { found = unpack_records(std::move(wanted), widths, pool.pool, buffers, room); });
  nb::list out;
  for (Buffer& buffer : buffers) out.append(nb::cast(std::move(buffer)));
  return nb::make_tuple(out, found.problem, found.row);
}

int write_parts(const std::vector<std::tuple<nb::bytes, int64_t, nb::object>>& parts) {
  std::vector<std::string> paths;
  std::vector<View> views;
  views.reserve(parts.size());
  for (const auto& [path, offset, data] : parts) paths.push_back(path_of(path)), views.emplace_back(data);
  int problem = 0;
  without_gil([&] {
    for (size_t i = 0; i < parts.size() && !problem; ++i) {
      problem = write_at(paths[i], std::get<1>(parts[i]), views[i].bytes());
    }
  });
  return problem;
}

}  // namespace

void bind_cache(nb::module_& module) {
  module.attr("VARIES") = kVaries;
  module.attr("ABSENT") = kAbsent;
  module.attr("DAMAGED") = kDamaged;
  module.attr("TOO_LARGE") = kTooLarge;
  nb::class_<SegmentHandle>(module, "Segment")
      .def(nb::init<const nb::bytes&, size_t, const nb::bytes&, size_t, uint32_t>())
      .def(nb::init<nb::handle, nb::handle, uint32_t>())
      .def("end_of", [](const SegmentHandle& own, uint64_t count) { return end_of_records(own.segment, count); });
  module.def("pack_records", pack);
  module.def("unpack_records", unpack, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("room") = 0);
  module.def("write_parts", write_parts);
}

}  // namespace stoker
