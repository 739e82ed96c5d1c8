// Checksums, framing, and the one call that turns a chunk of records into columns.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "common.h"
#include "example.h"
#include "open_file.h"
#include "record_index.h"

namespace stoker {
namespace {

using FileFields = std::tuple<nb::bytes, int64_t, int64_t>;
using ColumnFields = std::tuple<nb::bytes, Kind, Layout, Place, size_t, bool, std::optional<nb::bytes>>;
using IndexFields = std::tuple<int64_t, int64_t, int64_t, std::optional<nb::bytes>, std::optional<FileFields>, int64_t>;

std::string text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

File to_file(const FileFields& fields) { return {text(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)}; }

struct Files {
  explicit Files(const std::vector<FileFields>& listed) {
    for (const FileFields& fields : listed) files.push_back(to_file(fields));
  }
  std::vector<File> files;
};

void make_schema(Schema* self, const std::vector<ColumnFields>& wanted) {
  std::vector<Column> columns;
  for (const auto& [key, kind, layout, place, count, optional, fallback] : wanted) {
    columns.push_back({text(key), kind, layout, place, count, optional, std::nullopt});
    if (fallback) columns.back().fallback = text(*fallback);
  }
  new (self) Schema(std::move(columns));
}

// Keeps the bytes objects that hold offsets alive.
struct Index {
  explicit Index(std::vector<IndexFields> listed) : fields(std::move(listed)), index(convert()) {}

  std::vector<FileIndex> convert() {
    std::vector<FileIndex> files;
    for (const auto& [count, size, stride, offsets, stored, stored_at] : fields) {
      const size_t pages = (count + kPageRecords - 1) / kPageRecords;
      require(count >= 0 && (!offsets || offsets->size() == pages * sizeof(Page)), "offsets do not match the count");
      files.push_back({count, size, stride, offsets ? static_cast<const Page*>(offsets->data()) : nullptr,
                       stored ? std::optional(to_file(*stored)) : std::nullopt, stored_at});
      on_disk |= stored.has_value();
    }
    return files;
  }

  int64_t locate(nb::handle tags, nb::handle spans) const {
    const View rows(tags, true), out(spans, true);
    const size_t count = rows.count<Tag>();
    require(out.count<Span>() == count, "one span is needed for each row");
    for (size_t i = 0; i < count; ++i) {
      require(uint64_t(rows.as<Tag>()[i].ordinal) < uint64_t(index.count()), "position out of range");
    }
    int64_t unusable = -1;
    const auto find = [&] { unusable = index.locate(rows.as<Tag>(), out.as<Span>(), count); };
    on_disk ? without_gil(find) : find();
    return unusable;
  }

  bool on_disk = false;
  std::vector<IndexFields> fields;
  RecordIndex index;
};

nb::tuple decode(const Files& files, nb::handle tags, nb::handle spans, nb::list blocks, const Schema* schema, bool parse,
                 PoolHandle& handle) {
  const View rows(tags), places(spans);
  std::vector<View> views;
  std::vector<Bytes> memory;
  views.reserve(blocks.size());
  for (nb::handle block : blocks) memory.push_back(views.emplace_back(block).bytes());
  const Records records{files.files, memory, rows.as<Tag>(), places.as<Span>(), rows.count<Tag>()};
  require(places.count<Span>() == records.count, "one span is needed for each row");
  size_t expected = 0;
  for (size_t i = 0; i < records.count; ++i) {
    const Span& span = records.spans[i];
    if (span.block == kNowhere) continue;
    require(span.start >= 0 && span.size >= 0 && size_t(records.tags[i].split) < files.files.size(), "bad span");
    require(span.block == kInFile ||
                (size_t(span.block) < memory.size() && size_t(span.start + span.size) <= memory[span.block].size),
            "span outside its block");
    expected += std::min<int64_t>(span.size, 1 << 20);
  }
  std::vector<Buffer> buffers;
  std::vector<Fault> faults;
  without_gil([&] {
    const auto sink = schema  ? schema_sink(*schema, records.count, handle.pool)
                      : parse ? stored_sink(handle.pool)
                              : payload_sink(handle.pool, expected);
    faults = read_records(records, *sink, handle.pool);
    buffers = sink->finish();
  });
  return nb::make_tuple(std::move(buffers), std::move(faults));
}

nb::bytes to_bytes(const std::vector<Span>& spans) { return nb::bytes(spans.data(), spans.size() * sizeof(Span)); }

nb::bytes walk_block(nb::handle block, size_t start, size_t most, int64_t base) {
  return to_bytes(walk(View(block).bytes(), start, most, base));
}

std::tuple<nb::bytes, Fault> scan_file(const Files& files, size_t number, int64_t offset, size_t most) {
  require(offset >= 0, "negative offset");
  std::vector<Span> spans;
  Fault fault;
  without_gil([&] { spans = scan(files.files.at(number), offset, most, fault); });
  return {to_bytes(spans), fault};
}

std::tuple<nb::bytes, Fault> read_file(const Files& files, size_t number, int64_t offset, int64_t size) {
  const File& file = files.files.at(number);
  nb::bytes data(nullptr, std::max<int64_t>(0, std::min(size, file.size - offset)));
  uint8_t* to = reinterpret_cast<uint8_t*>(const_cast<char*>(data.c_str()));
  const size_t wanted = data.size();
  Fault fault;
  without_gil([&] {
    OpenFile open;
    if (!(fault = open.use(file))) fault = open.read(to, wanted, offset);
  });
  return {data, fault};
}

void fill_spans(nb::handle out, int64_t offset, int64_t size) {
  const View view(out, true);
  for (size_t i = 0; i < view.count<Span>(); ++i, offset += size) view.as<Span>()[i] = {kInFile, offset, size, offset};
}

nb::bytes frame_payload(nb::handle payload) {
  const View view(payload);
  nb::bytes framed(nullptr, view.bytes().size + kFrameBytes);
  frame(view.bytes(), reinterpret_cast<uint8_t*>(const_cast<char*>(framed.c_str())));
  return framed;
}

nb::bytes encode_varints(nb::handle numbers) {
  const View view(numbers);
  std::string out;
  for (size_t i = 0; i < view.count<uint64_t>(); ++i) {
    uint64_t value = load<uint64_t>(view.bytes().data + 8 * i);
    for (; value >= 0x80; value >>= 7) out.push_back(char(value | 0x80));
    out.push_back(char(value));
  }
  return nb::bytes(out.data(), out.size());
}

const uint8_t* header_of(const nb::bytes& header) {
  require(header.size() >= kHeaderBytes, "a header has 12 bytes");
  return static_cast<const uint8_t*>(header.data());
}

uint32_t checksum(nb::handle data, const std::optional<std::string>& name) {
  const View view(data);
  if (!name) return crc32c(view.bytes().data, view.bytes().size);
  for (const CrcKernel& kernel : crc_kernels()) {
    if (*name == kernel.name) return ~kernel.update(~0u, view.bytes().data, view.bytes().size);
  }
  throw std::invalid_argument("this CPU has no such kernel");
}

void bind_enums(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("NONE", Kind::none)
      .value("BYTES", Kind::bytes)
      .value("FLOATS", Kind::floats)
      .value("INTS", Kind::ints);
  nb::enum_<Layout>(module, "Layout")
      .value("FIXED", Layout::fixed)
      .value("RAGGED", Layout::ragged)
      .value("RAW", Layout::raw);
  nb::enum_<Place>(module, "Place")
      .value("FEATURES", Place::features)
      .value("FEATURE_LISTS", Place::feature_lists)
      .value("EITHER", Place::either);
  nb::enum_<Problem>(module, "Problem")
      .value("NONE", Problem::none)
      .value("UNREADABLE", Problem::unreadable)
      .value("CHANGED", Problem::changed)
      .value("BAD_HEADER", Problem::bad_header)
      .value("TOO_LONG", Problem::too_long)
      .value("CUT", Problem::cut)
      .value("MISPLACED", Problem::misplaced)
      .value("BAD_PAYLOAD", Problem::bad_payload)
      .value("MALFORMED", Problem::malformed)
      .value("TOO_DEEP", Problem::too_deep)
      .value("MISSING", Problem::missing)
      .value("WRONG_KIND", Problem::wrong_kind)
      .value("WRONG_COUNT", Problem::wrong_count)
      .value("WRONG_SIZE", Problem::wrong_size);
}

}  // namespace

void bind_tfrecord(nb::module_& module) {
  bind_enums(module);
  nb::class_<Fault>(module, "Fault")
      .def_ro("problem", &Fault::problem)
      .def_ro("found", &Fault::found)
      .def_ro("column", &Fault::column)
      .def_ro("step", &Fault::step)
      .def_ro("row", &Fault::row);
  nb::class_<Files>(module, "Files")
      .def(nb::init<const std::vector<FileFields>&>())
      .def("read", read_file)
      .def("scan", scan_file);
  nb::class_<Schema>(module, "Schema").def("__init__", make_schema);
  nb::class_<Index>(module, "Index").def(nb::init<std::vector<IndexFields>>()).def("locate", &Index::locate);

  module.attr("MAX_RECORD_BYTES") = kMaxRecordBytes;
  module.attr("MAX_NESTING") = kMaxNesting;
  module.attr("PAGE_RECORDS") = kPageRecords;
  module.attr("NOWHERE") = kNowhere;
  module.def("decode", decode, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("walk", walk_block);
  module.def("fill_spans", fill_spans);
  module.def("frame", frame_payload);
  module.def("encode_varints", encode_varints);
  module.def("header_is_intact", [](const nb::bytes& header) { return header_is_intact(header_of(header)); });
  module.def("mend_header", [](const nb::bytes& header) { return mend_header(header_of(header)); });
  module.def("find_header", [](nb::handle block, size_t start) { return find_header(View(block).bytes(), start); });
  module.def("crc32c", checksum, nb::arg("data"), nb::arg("kernel").none() = nb::none());
  module.def("crc_kernels", [] {
    std::vector<std::string> names;
    for (const CrcKernel& kernel : crc_kernels()) names.push_back(kernel.name);
    return names;
  });
}

}  // namespace stoker
