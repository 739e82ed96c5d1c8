// The tables of OFF and PLY files, in text or in binary.
#include <limits>
#include <stdexcept>

#include "mesh_text.h"

namespace stoker {
namespace {

// Calls `use` with a zero of the type that the letter stands for.
template <class Use>
auto with_type(char type, Use use) {
  switch (type) {
    case 'b': return use(int8_t{});
    case 'B': return use(uint8_t{});
    case 'h': return use(int16_t{});
    case 'H': return use(uint16_t{});
    case 'i': return use(int32_t{});
    case 'I': return use(uint32_t{});
    case 'q': return use(int64_t{});
    case 'Q': return use(uint64_t{});
    case 'f': return use(float{});
    case 'd': return use(double{});
  }
  throw std::invalid_argument("unknown type");
}

// A row is a line.
class TextRows : public MeshText {
 public:
  using MeshText::MeshText;
  static constexpr bool kText = true;
  static size_t least_bytes(char) { return 2; }

  void start_row() {
    if (!next_line()) fail(Flaw::cut);
  }
  void end_row() {
    if (more()) fail(Flaw::too_many);
  }
  int64_t whole(char) { return MeshText::whole(); }

  // As the binary form of the file would hold it.
  double number(char type) {
    if (type == 'd') return real();
    if (type == 'f') return float(real());
    const size_t before = offset();
    const double value = double(MeshText::whole());
    const bool fits = with_type(type, [&](auto zero) {
      using Limits = std::numeric_limits<decltype(zero)>;
      return value >= double(Limits::lowest()) && value <= double(Limits::max());
    });
    if (!fits || !is_whole(value)) throw MeshFault{Flaw::out_of_range, before};
    return value;
  }
};

class BinaryRows {
 public:
  BinaryRows(Bytes data, size_t offset, bool swapped) : data_(data), offset_(offset), swapped_(swapped) {}
  static constexpr bool kText = false;
  static size_t least_bytes(char type) {
    return with_type(type, [](auto zero) { return sizeof zero; });
  }

  size_t offset() const { return offset_; }
  size_t left() const { return data_.size - offset_; }
  void start_row() {}
  void end_row() {}
  void next_line() {}

  double number(char type) {
    return with_type(type, [&](auto value) {
      if (left() < sizeof value) throw MeshFault{Flaw::cut, offset_};
      uint8_t bytes[sizeof value];
      std::memcpy(bytes, data_.data + offset_, sizeof bytes);
      if (swapped_) std::reverse(bytes, bytes + sizeof bytes);
      value = load<decltype(value)>(bytes);
      if constexpr (std::is_integral_v<decltype(value)> && sizeof value == 8) {
        if (!is_whole(double(value))) throw MeshFault{Flaw::out_of_range, offset_};
      }
      offset_ += sizeof value;
      return double(value);
    });
  }

  int64_t whole(char type) {
    const size_t before = offset_;
    const double value = number(type);
    if (!is_whole(value)) throw MeshFault{Flaw::not_whole, before};
    return int64_t(value);
  }

 private:
  const Bytes data_;
  size_t offset_;
  const bool swapped_;
};

template <class Rows>
int64_t read_length(Rows& rows, char type) {
  const size_t before = rows.offset();
  const int64_t length = rows.whole(type);
  if (length < 0 || length > INT32_MAX) throw MeshFault{Flaw::out_of_range, before};
  return length;
}

template <class Rows>
void read_numbers(Rows& rows, const Property& property, List& list) {
  const size_t before = rows.offset(), had = list.numbers.size();
  bool counted = true;
  if constexpr (Rows::kText) {
    counted = property.role != Role::color;
    for (int most = 5; !counted && most && rows.more(); --most) list.numbers.push_back(rows.real());
  }
  for (int64_t left = counted ? read_length(rows, property.length_type) : 0; left; --left) {
    list.numbers.push_back(rows.number(property.type));
  }
  const size_t length = list.numbers.size() - had;
  if (property.role == Role::color && (length == 2 || length > 4)) throw MeshFault{Flaw::bad_color, before};
  list.lengths.push_back(int32_t(length));
}

template <class Rows>
void read_triangles(Rows& rows, const Property& property, int64_t vertex_count, List& list) {
  const bool strips = property.role == Role::strips;
  int32_t made = 0;
  int64_t first = 0, second = 0, seen = 0;
  for (int64_t left = read_length(rows, property.length_type); left; --left) {
    const size_t before = rows.offset();
    const int64_t third = rows.whole(property.type);
    if (third < 0 || third >= vertex_count) {
      if (!strips || third != -1) throw MeshFault{Flaw::bad_index, before};
      seen = 0;
      continue;
    }
    // Every other triangle of a strip faces backwards, and those with no area only turn a corner.
    if (seen >= 2 && !(strips && (first == second || second == third || first == third))) {
      const bool flipped = strips && seen % 2;
      list.triangles.push_back(flipped ? second : first);
      list.triangles.push_back(flipped ? first : second);
      list.triangles.push_back(third);
      ++made;
    }
    if (strips || seen == 1) first = second;
    second = third;
    ++seen;
  }
  list.lengths.push_back(made);
}

template <class Rows>
Table read_table(Rows& rows, const Element& element, int64_t vertex_count) {
  Table table;
  size_t scalars = 0;
  for (const Property& property : element.properties) {
    const size_t most = std::min(element.count, rows.left() / Rows::least_bytes(property.type));
    if (property.role == Role::scalar) {
      ++scalars;
      continue;
    }
    List& list = table.lists.emplace_back();
    if (property.role == Role::polygon) list.triangles.reserve(3 * std::min(most, rows.left() / 4));
    if (property.role != Role::list) list.lengths.reserve(most);
  }
  if (element.properties.empty()) return table;
  table.scalars.reserve(scalars ? scalars * std::min(element.count, rows.left() / scalars) : 0);
  for (size_t row = 0; row < element.count; ++row) {
    rows.start_row();
    List* list = table.lists.data();
    for (const Property& property : element.properties) {
      if (property.role == Role::scalar) {
        table.scalars.push_back(rows.number(property.type));
      } else if (property.role == Role::polygon || property.role == Role::strips) {
        read_triangles(rows, property, vertex_count, *list++);
      } else {
        read_numbers(rows, property, *list++);
      }
    }
    rows.end_row();
  }
  return table;
}

// Flattened, so that the place in the data stays in a register.
template <class Rows>
[[gnu::flatten]] std::vector<Table> read_all(Rows rows, size_t& offset, const std::vector<Element>& elements,
                                             int64_t vertex_count) {
  std::vector<Table> tables;
  for (const Element& element : elements) tables.push_back(read_table(rows, element, vertex_count));
  rows.next_line();
  offset = rows.offset();
  return tables;
}

}  // namespace

std::vector<Table> read_tables(Bytes data, size_t& offset, Encoding encoding, const std::vector<Element>& elements,
                               int64_t vertex_count) {
  if (encoding == Encoding::text) return read_all(TextRows(data, offset), offset, elements, vertex_count);
  return read_all(BinaryRows(data, offset, encoding == Encoding::big_endian), offset, elements, vertex_count);
}

}  // namespace stoker
