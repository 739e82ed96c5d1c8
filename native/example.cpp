#include "example.h"

#include <algorithm>

namespace stoker {
namespace {

inline uint64_t low_bytes(uint64_t word, size_t size) { return size >= 8 ? word : word & ~(~uint64_t{0} << 8 * size); }

inline size_t value_bytes(const Column& column) {
  return column.kind == Kind::floats ? 4 : column.kind == Kind::ints ? 8 : 1;
}

inline bool holds_strings(const Column& column) { return column.kind == Kind::bytes && column.layout != Layout::raw; }

// Whether each row takes a known number of bytes, so that it can be written straight to its place.
inline bool is_dense(const Column& column) {
  return column.place == Place::features && column.layout != Layout::ragged && !holds_strings(column);
}

}  // namespace

Schema::Schema(std::vector<Column> wanted) : columns(std::move(wanted)) {
  int bits = 4;
  while ((size_t{1} << bits) < 8 * columns.size()) ++bits;
  shift_ = 64 - bits;
  // A collision costs a mispredicted branch in every record, so try a few multipliers for one with none.
  for (int attempt = 0, collisions = 1; collisions && attempt < 64; ++attempt) {
    multiplier_ = mix(0, attempt) | 1;
    table_.assign(size_t{1} << bits, {});
    first_with_key.clear();
    collisions = 0;
    for (size_t c = 0; c < columns.size(); ++c) {
      const Column& column = columns[c];
      const std::string padded = column.key + std::string(kSlack, '\0');
      const Bytes key{reinterpret_cast<const uint8_t*>(padded.data()), column.key.size()};
      if (const Key* known = table().find(key)) {
        table_[known - table_.data()].scalar = Kind::none;
        first_with_key.push_back(known->column);
        continue;
      }
      const uint64_t head = low_bytes(load<uint64_t>(key.data), key.size);
      size_t slot = table().slot_of(head, key);
      for (; table_[slot].column >= 0; ++collisions) slot = (slot + 1) & (table_.size() - 1);
      const bool scalar = is_dense(column) && column.layout == Layout::fixed && column.count == 1;
      table_[slot] = {head, key.size, int(c), scalar ? column.kind : Kind::none};
      first_with_key.push_back(c);
    }
  }
  for (const Column& column : columns) reads_lists |= column.place != Place::features;
}

inline size_t Schema::Table::slot_of(uint64_t head, Bytes key) const {
  const uint64_t tail = key.size > 8 ? scramble(load<uint64_t>(key.end() - 8) + key.size) : 0;
  return ((head ^ tail) * multiplier) >> shift;
}

inline const Schema::Key* Schema::Table::find(Bytes key) const {
  const uint64_t head = low_bytes(load<uint64_t>(key.data), key.size);
  for (size_t slot = slot_of(head, key);; slot = (slot + 1) & (~uint64_t{0} >> shift)) {
    const Key& known = keys[slot];
    if (known.head == head && known.size == key.size &&
        (key.size <= 8 || !std::memcmp(columns[known.column].key.data(), key.data, key.size))) {
      return &known;
    }
    if (known.column < 0) return nullptr;
  }
}

namespace {

// Decodes a varint of `size` bytes, with no branch on sizes from 1 to 8. False if it is not one varint.
inline bool one_varint(const uint8_t* at, size_t size, uint64_t& value) {
  constexpr uint64_t kHigh = 0x8080808080808080ull;
  uint64_t bits = load<uint64_t>(at), top = 0;
  if (__builtin_expect(size <= 8, true)) {
    const uint64_t mask = ~uint64_t{0} >> (64 - 8 * size);
    bits = (bits & mask) ^ (kHigh & mask >> 8);
  } else {
    if (size > 10 || at[size - 1] & 0x80 || (size == 10 && !(at[8] & 0x80))) return false;
    bits ^= kHigh;
    top = uint64_t(at[8] & 0x7f) << 56 | (size == 10 ? uint64_t(at[9]) << 63 : 0);
  }
  if (bits & kHigh) return false;
  bits -= (bits & 0x7f007f007f007f00ull) >> 1;
  bits = (bits & 0x00003fff00003fffull) | (bits & 0x3fff00003fff0000ull) >> 2;
  value = uint32_t(bits) | (bits >> 32) << 28 | top;
  return true;
}

class SchemaSink : public Sink {
 public:
  SchemaSink(const Schema& schema, size_t rows, const std::shared_ptr<Pool>& pool)
      : schema_(schema), found_(schema.columns.size()), entries_(schema.columns.size()) {
    outputs_.reserve(schema.columns.size());
    for (const Column& column : schema.columns) {
      Output& out = outputs_.emplace_back(pool);
      if (is_dense(column)) {
        found_[outputs_.size() - 1].dense = out.values.extend(rows * column.count * value_bytes(column));
        continue;
      }
      ordered_ = true;
      for (Buffer* offsets : {&out.strings, &out.lists, &out.steps}) offsets->push(0);
    }
  }

  bool ordered() const override { return ordered_; }

  void expect(size_t row) const override {
    for (size_t c = 0; c < found_.size() && !ordered_; ++c) {
      const size_t size = schema_.columns[c].count * value_bytes(schema_.columns[c]);
      if (size >= kLine) prepare_out(found_[c].dense + row * size, size);
    }
  }

  Fault add(size_t row, Bytes payload) override {
    ++record_;
    scalars_ = 0;
    try {
      each_sized(payload, [&](uint32_t field, Bytes map) {
        if (field == 1) scan_features(map, row);
        if (field == 2 && schema_.reads_lists) scan_lists(map);
      });
      if (scalars_ == outputs_.size()) return {};
      for (size_t c = 0; c < outputs_.size(); ++c) {
        if (found_[c].written == record_) continue;
        if (Fault fault = fill(c, row)) return fault.column = c, fault;
      }
    } catch (const WireError& error) {
      return {error.problem};
    }
    return {};
  }

  void blank(size_t row) override {
    for (size_t c = 0; c < outputs_.size(); ++c) {
      const Column& column = schema_.columns[c];
      Output& out = outputs_[c];
      const size_t row_bytes = column.count * value_bytes(column);
      if (is_dense(column)) {
        std::memset(out.values.data() + row * row_bytes, 0, row_bytes);
        continue;
      }
      // Walk down the offsets to where the row began, cutting each level there.
      const auto cut = [](Buffer& offsets, size_t kept) {
        offsets.truncate(8 * (kept + 1));
        return size_t(offsets.at(kept));
      };
      const bool stepped = column.place != Place::features, ragged = column.layout == Layout::ragged;
      const size_t lists = stepped ? cut(out.steps, row) : row;
      const size_t values = ragged ? cut(out.lists, lists) : lists * column.count;
      out.values.truncate(holds_strings(column) ? cut(out.strings, values) : values * value_bytes(column));
      if (stepped) {
        out.steps.push(lists);
      } else if (ragged) {
        out.lists.push(values);
      } else {
        for (size_t i = 0; i < column.count; ++i) out.strings.push(out.values.size());
      }
    }
  }

  std::vector<Buffer> finish() override {
    std::vector<Buffer> buffers;
    for (Output& out : outputs_) {
      for (Buffer* buffer : {&out.values, &out.strings, &out.lists, &out.steps}) buffers.push_back(std::move(*buffer));
    }
    return buffers;
  }

 private:
  struct Output {
    explicit Output(const std::shared_ptr<Pool>& pool) : values(pool), strings(pool), lists(pool), steps(pool) {}
    Buffer values, strings, lists, steps;
  };

  // Fields that hold a record number are true of that record only, so nothing is cleared between records.
  struct Found {
    uint8_t* dense = nullptr;
    uint64_t written = 0;
  };
  struct Entries {
    Bytes feature, list;
    uint64_t has_feature = 0, has_list = 0;
  };

  // Writes single numbers at once, and notes where other entries lie: a later one may replace them.
  void scan_features(Bytes features, size_t row) {
    for (Wire wire(features); wire.more();) {
      wire.at = scan_scalars(wire.at, wire.end, row);
      if (!wire.more()) break;
      const uint32_t tag = wire.tag();
      if (tag != wire_tag(1, kSized)) {
        wire.skip(tag);
        continue;
      }
      const Bytes entry = wire.sized();
      const Schema::Key* key = schema_.table().find(entry_key(entry));
      if (!key) continue;
      scalars_ -= std::exchange(found_[key->column].written, 0) == record_;
      entries_[key->column].feature = entry;
      entries_[key->column].has_feature = record_;
    }
  }

  // Takes short entries in the form that protobuf writers give them, and returns where the first other one is:
  //   0a size  0a size key  12 size  (12|1a) size  0a size  number
  // It is kept out of line, where the compiler has registers enough for the whole loop.
  __attribute__((noinline)) const uint8_t* scan_scalars(const uint8_t* at, const uint8_t* end, size_t row) {
    Found* const found = found_.data();
    const uint64_t record = record_;
    const Schema::Table table = schema_.table();
    size_t scalars = scalars_;
    while (at != end) {
      const uint32_t start = load<uint32_t>(at);
      const size_t size = at[1], key_size = at[3];
      if ((start & 0x80ff80ff) != 0x000a000a || size + 2 > size_t(end - at) || key_size + 4 > size) break;
      const uint8_t* value = at + 4 + key_size;
      const size_t feature_size = size - key_size - 4;
      if (load<uint16_t>(value) != (0x12 | feature_size << 8)) break;
      if (const Schema::Key* key = table.find({at + 4, key_size})) {
        Found& column = found[key->column];
        const uint32_t list = load<uint32_t>(value + 2);
        if (key->scalar == Kind::floats && feature_size == 8 && list == 0x040a0612) {
          std::memcpy(column.dense + 4 * row, value + 6, 4);
        } else if (uint64_t number; key->scalar == Kind::ints && feature_size > 4 &&
                                    list == (0x000a001a | (feature_size - 2) << 8 | (feature_size - 4) << 24) &&
                                    one_varint(value + 6, feature_size - 4, number)) {
          store(column.dense + 8 * row, number);
        } else {
          break;
        }
        scalars += std::exchange(column.written, record) != record;
      }
      at += size + 2;
    }
    scalars_ = scalars;
    return at;
  }

  void scan_lists(Bytes lists) {
    each_field(lists, 1, [&](Bytes entry) {
      if (const Schema::Key* key = schema_.table().find(entry_key(entry))) {
        entries_[key->column].list = entry;
        entries_[key->column].has_list = record_;
      }
    });
  }

  Fault fill(size_t c, size_t row) {
    const Column& column = schema_.columns[c];
    const Entries& entries = entries_[schema_.first_with_key[c]];
    Output& out = outputs_[c];
    const bool listed = column.place != Place::features && entries.has_list == record_;
    const bool featured = column.place != Place::feature_lists && entries.has_feature == record_;
    values_.from_entry(featured ? entries.feature : Bytes{});
    if (column.place == Place::features) {
      return put(column, out, is_dense(column) ? out.values.data() + row * column.count * value_bytes(column) : nullptr);
    }
    int64_t steps = 0;
    if (listed) {
      Fault fault;
      each_step(entries.list, [&](Bytes feature) {
        if (fault) return;
        values_.from_feature(feature);
        fault = put(column, out, nullptr);
        fault.step = steps++;
      });
      if (fault) return fault;
    } else if (values_.kind != Kind::none) {
      if (values_.kind != column.kind) return {Problem::wrong_kind, int64_t(values_.kind)};
      const int64_t count = append(out);
      if (count && (!column.count || count % column.count)) return {Problem::wrong_count, count};
      steps = count ? count / column.count : 0;
    } else if (!column.optional) {
      return {Problem::missing};
    }
    out.steps.push(out.steps.at(out.steps.count() - 1) + steps);
    return {};
  }

  size_t append(Output& out) const {
    return values_.kind == Kind::bytes ? values_.append_strings(out.values, out.strings)
                                       : values_.append_numbers(out.values);
  }

  // Writes `values_` as one row or step: to `place` if there is one, else to the end of the column.
  Fault put(const Column& column, Output& out, uint8_t* place) {
    if (values_.kind == Kind::none && column.layout != Layout::ragged) {
      if (!column.fallback) return {Problem::missing};
      values_.from_feature({reinterpret_cast<const uint8_t*>(column.fallback->data()), column.fallback->size()});
    }
    if (values_.kind != Kind::none && values_.kind != column.kind) return {Problem::wrong_kind, int64_t(values_.kind)};
    if (column.layout == Layout::ragged) {
      const size_t count = append(out);
      out.lists.push(out.lists.at(out.lists.count() - 1) + count);
      return {};
    }
    if (column.layout == Layout::raw) {
      int64_t count = 0;
      Bytes raw;
      values_.each_string([&](Bytes value) { raw = value, ++count; });
      if (count != 1) return {Problem::wrong_count, count};
      if (raw.size != column.count) return {Problem::wrong_size, int64_t(raw.size)};
      copy_out(place ? place : out.values.extend(raw.size), raw.data, raw.size);
      return {};
    }
    const size_t width = value_bytes(column);
    const size_t count = place ? values_.copy_numbers(place, column.count * width) / width : append(out);
    return count == column.count ? Fault{} : Fault{Problem::wrong_count, int64_t(count)};
  }

  const Schema& schema_;
  std::vector<Output> outputs_;
  std::vector<Found> found_;
  std::vector<Entries> entries_;
  Values values_;
  uint64_t record_ = 0;
  size_t scalars_ = 0;  // columns of this record that are written already
  bool ordered_ = false;
};

}  // namespace

std::unique_ptr<Sink> schema_sink(const Schema& schema, size_t rows, const std::shared_ptr<Pool>& pool) {
  return std::make_unique<SchemaSink>(schema, rows, pool);
}

}  // namespace stoker
