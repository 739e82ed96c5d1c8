// Lists every feature of a record, for readers that were given no specification.
#include "example.h"

namespace stoker {
namespace {

class StoredSink : public Sink {
 public:
  explicit StoredSink(const std::shared_ptr<Pool>& pool)
      : floats_(pool), ints_(pool), text_(pool), strings_(pool), lists_(pool), entries_(pool), rows_(pool) {
    strings_.push(0);
  }

  Fault add(size_t, Bytes payload) override {
    try {
      each_sized(payload, [&](uint32_t field, Bytes map) {
        if (field <= 2) each_field(map, 1, [&](Bytes entry) { add_entry(entry, field == 2); });
      });
    } catch (const WireError& error) {
      return {error.problem};
    }
    rows_.push(entries_.count() / 4);
    return {};
  }

  // Values that a failed row left behind do no harm once no entry points to them.
  void blank(size_t row) override {
    const int64_t kept = row ? rows_.at(row - 1) : 0;
    entries_.truncate(4 * 8 * kept);
    rows_.push(kept);
  }

  std::vector<Buffer> finish() override {
    std::vector<Buffer> buffers;
    for (Buffer* buffer : {&floats_, &ints_, &text_, &strings_, &lists_, &entries_, &rows_}) {
      buffers.push_back(std::move(*buffer));
    }
    return buffers;
  }

 private:
  void add_entry(Bytes entry, bool stepped) {
    const int64_t key = strings_.count() - 1, first = lists_.count() / 3;
    text_.append(entry_key(entry));
    strings_.push(text_.size());
    if (stepped) {
      each_step(entry, [&](Bytes feature) {
        values_.from_feature(feature);
        add_list();
      });
    } else {
      values_.from_entry(entry);
      add_list();
    }
    for (const int64_t field : {key, int64_t(stepped), first, int64_t(lists_.count() / 3)}) entries_.push(field);
  }

  void add_list() {
    int64_t start, count;
    if (values_.kind == Kind::bytes) {
      start = strings_.count() - 1, count = values_.append_strings(text_, strings_);
    } else if (values_.kind == Kind::ints) {
      start = ints_.count(), count = values_.append_numbers(ints_);
    } else {
      start = floats_.size() / 4, count = values_.append_numbers(floats_);
    }
    for (const int64_t field : {int64_t(values_.kind), start, start + count}) lists_.push(field);
  }

  Buffer floats_, ints_, text_, strings_, lists_, entries_, rows_;
  Values values_;
};

}  // namespace

std::unique_ptr<Sink> stored_sink(const std::shared_ptr<Pool>& pool) { return std::make_unique<StoredSink>(pool); }

}  // namespace stoker
