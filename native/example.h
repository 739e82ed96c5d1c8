// Parses Example and SequenceExample payloads into columns.
#pragma once

#include <optional>

#include "wire.h"

namespace stoker {

enum class Layout { fixed, ragged, raw };

enum class Place {
  features,       // an Example's features, or a SequenceExample's context
  feature_lists,
  either,         // a feature list, or else a feature that is cut into steps of `count` values
};

struct Column {
  std::string key;
  Kind kind;
  Layout layout;
  Place place;
  size_t count;   // values for a fixed layout, bytes for a raw one
  bool optional;  // whether an absent feature list means no steps
  std::optional<std::string> fallback;  // a serialised Feature, for one that is absent or has no kind
};

// The columns to extract, with a hash table of their keys.
class Schema {
 public:
  explicit Schema(std::vector<Column> columns);

  struct Key {
    uint64_t head = 0;  // the first eight bytes, padded with zeros
    size_t size = SIZE_MAX;  // SIZE_MAX marks a free slot
    int column = -1;  // the first column with this key
    Kind scalar = Kind::none;  // set where that is the only such column, and holds one number
  };

  // A copy can stay in registers, while members would be loaded again after each write of bytes.
  struct Table {
    const Key* keys;
    const Column* columns;
    uint64_t multiplier;
    int shift;

    // `key` must be followed by slack.
    const Key* find(Bytes key) const;
    size_t slot_of(uint64_t head, Bytes key) const;
  };
  Table table() const { return {table_.data(), columns.data(), multiplier_, shift_}; }

  std::vector<Column> columns;
  std::vector<int> first_with_key;  // for each column
  bool reads_lists = false;

 private:
  std::vector<Key> table_;
  int shift_;
  uint64_t multiplier_;
};

// Finishes with four buffers for each column: values, then the offsets of strings, of ragged lists and of steps.
std::unique_ptr<Sink> schema_sink(const Schema& schema, size_t rows, const std::shared_ptr<Pool>& pool);

// Keeps every feature as stored. Finishes with seven buffers: floats, ints, string bytes, string offsets;
// lists as (kind, start, stop); entries as (key's string number, is a feature list, first list, stop list);
// and where each row's entries stop.
std::unique_ptr<Sink> stored_sink(const std::shared_ptr<Pool>& pool);

}  // namespace stoker
