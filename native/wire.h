// The protobuf wire format, as far as Example and SequenceExample need it.
#pragma once

#include <vector>

#include "copy.h"
#include "records.h"

namespace stoker {

constexpr int kMaxNesting = 100;

// Thrown for bytes that are no message. It is rare, and would otherwise be checked at every level.
struct WireError {
  Problem problem = Problem::malformed;
};

enum WireType { kVarint = 0, kFixed64 = 1, kSized = 2, kGroupStart = 3, kGroupEnd = 4, kFixed32 = 5 };

constexpr uint32_t wire_tag(uint32_t field, WireType type) { return field << 3 | type; }

struct Wire {
  const uint8_t* at;
  const uint8_t* end;

  explicit Wire(Bytes bytes) : at(bytes.data), end(bytes.end()) {}
  bool more() const { return at != end; }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 70 && more(); shift += 7) {
      const uint64_t byte = *at++;
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    throw WireError{};
  }

  uint32_t tag() {
    const uint64_t value = varint();
    if (value < 8 || value >> 32) throw WireError{};
    return value;
  }

  Bytes fixed(uint64_t size) {
    if (size > size_t(end - at)) throw WireError{};
    at += size;
    return {at - size, size};
  }

  Bytes sized() { return fixed(varint()); }

  void skip(uint32_t field, int depth = 0) {
    switch (field & 7) {
      case kVarint: varint(); return;
      case kFixed64: fixed(8); return;
      case kSized: sized(); return;
      case kFixed32: fixed(4); return;
      case kGroupStart:
        if (depth == kMaxNesting) throw WireError{Problem::too_deep};
        for (uint32_t inner; (inner = tag()) != field + 1;) skip(inner, depth + 1);
        return;
      default: throw WireError{};
    }
  }
};

// Calls visit(field number, bytes) for each length-delimited field, and skips the others.
template <class Visit>
inline void each_sized(Bytes message, Visit visit) {
  for (Wire wire(message); wire.more();) {
    const uint32_t tag = wire.tag();
    if ((tag & 7) == kSized) {
      visit(tag >> 3, wire.sized());
    } else {
      wire.skip(tag);
    }
  }
}

template <class Visit>
inline void each_field(Bytes message, uint32_t number, Visit visit) {
  each_sized(message, [&](uint32_t field, Bytes bytes) {
    if (field == number) visit(bytes);
  });
}

inline Bytes entry_key(Bytes entry) {
  Bytes key{entry.data, 0};
  each_field(entry, 1, [&](Bytes bytes) { key = bytes; });
  return key;
}

// Calls visit(Feature message) for each step of an entry of feature_lists.
template <class Visit>
inline void each_step(Bytes entry, Visit visit) {
  each_field(entry, 2, [&](Bytes list) { each_field(list, 1, visit); });
}

// The values are the field numbers of Feature's oneof.
enum class Kind { none = 0, bytes = 1, floats = 2, ints = 3 };

// The values of one Feature. Repeated messages merge: lists of one kind join, and another kind replaces them.
class Values {
 public:
  Kind kind = Kind::none;

  void from_feature(Bytes feature) {
    clear();
    merge(feature);
  }

  void from_entry(Bytes entry) {
    clear();
    each_field(entry, 2, [&](Bytes feature) { merge(feature); });
  }

  // An upper bound on the bytes that `copy_numbers` can write.
  size_t most_bytes() const {
    size_t size = 0;
    for (const Bytes& list : lists_) size += list.size;
    return kind == Kind::ints ? 8 * size : size;
  }

  // Writes floats or ints while they fit in `room` bytes. Returns the bytes that all of them take.
  size_t copy_numbers(uint8_t* out, size_t room) const {
    size_t size = 0;
    const auto put_floats = [&](Bytes run) {
      if (run.size % 4) throw WireError{};
      if (size + run.size <= room) copy_out(out + size, run.data, run.size);
      size += run.size;
    };
    const auto put_int = [&](uint64_t value) {
      if (size + 8 <= room) store(out + size, value);
      size += 8;
    };
    for (const Bytes& list : lists_) {
      for (Wire wire(list); wire.more();) {
        const uint32_t tag = wire.tag();
        if (kind == Kind::floats && tag == wire_tag(1, kSized)) {
          put_floats(wire.sized());
        } else if (kind == Kind::floats && tag == wire_tag(1, kFixed32)) {
          put_floats(wire.fixed(4));
        } else if (kind == Kind::ints && tag == wire_tag(1, kSized)) {
          for (Wire run(wire.sized()); run.more();) put_int(run.varint());
        } else if (kind == Kind::ints && tag == wire_tag(1, kVarint)) {
          put_int(wire.varint());
        } else {
          wire.skip(tag);
        }
      }
    }
    return size;
  }

  // Appends the numbers to `out`. Returns how many there were.
  size_t append_numbers(Buffer& out) const {
    const size_t room = most_bytes(), size = copy_numbers(out.reserve(room), room);
    out.extend(size);
    return size / (kind == Kind::ints ? 8 : 4);
  }

  // Appends the strings to `data`, and where each ends to `offsets`. Returns how many there were.
  size_t append_strings(Buffer& data, Buffer& offsets) const {
    const size_t before = offsets.count();
    each_string([&](Bytes value) {
      data.append(value);
      offsets.push(data.size());
    });
    return offsets.count() - before;
  }

  template <class Visit>
  void each_string(Visit visit) const {
    for (const Bytes& list : lists_) each_field(list, 1, visit);
  }

 private:
  void clear() {
    kind = Kind::none;
    lists_.clear();
  }

  void merge(Bytes feature) {
    each_sized(feature, [&](uint32_t field, Bytes list) {
      if (field > 3) return;
      if (kind != Kind(field)) lists_.clear();
      kind = Kind(field);
      lists_.push_back(list);
    });
  }

  std::vector<Bytes> lists_;
};

}  // namespace stoker
