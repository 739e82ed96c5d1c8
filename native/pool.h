// Recycled memory for batches. Fresh pages cost more to fault in than to fill.
#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "bytes.h"

#ifdef STOKER_FENCED
#include <sanitizer/asan_interface.h>
#endif

namespace stoker {

struct Allocation {
  uint8_t* data = nullptr;
  size_t capacity = 0;
};

// Keeps at most `limit` idle bytes. It never blocks: when it has nothing that fits, it allocates.
class Pool {
 public:
  explicit Pool(size_t limit) : limit_(limit) {}
  ~Pool() { trim(); }

  Allocation take(size_t size);
  void give(Allocation allocation);
  size_t idle_bytes();
  void trim();
  void close();

 private:
  void shrink_to(size_t bytes);

  std::mutex mutex_;
  std::vector<Allocation> idle_;  // oldest first
  size_t idle_bytes_ = 0;
  size_t limit_;
};

// Growable bytes, aligned to 64, that go back to their pool on destruction.
class Buffer {
 public:
  explicit Buffer(std::shared_ptr<Pool> pool, size_t size = 0) : pool_(std::move(pool)) { extend(size); }
  Buffer(Buffer&& other) noexcept
      : pool_(std::move(other.pool_)), held_(std::exchange(other.held_, {})), size_(std::exchange(other.size_, 0)) {}
  ~Buffer() {
    fence(held_.capacity);
    if (held_.data) pool_->give(held_);
  }

  uint8_t* data() const { return held_.data; }
  size_t size() const { return size_; }
  void truncate(size_t size) { size_ = size; }

  // Room for `more` bytes at the end, which `extend` then claims.
  uint8_t* reserve(size_t more) {
    if (more > held_.capacity - size_ || !held_.data) fence(held_.capacity), grow(size_ + more);
    fence(size_ + more);
    return held_.data + size_;
  }
  uint8_t* extend(size_t more) {
    uint8_t* room = reserve(more);
    size_ += more;
    return room;
  }
  void append(Bytes bytes) {
    if (bytes.size) std::memcpy(extend(bytes.size), bytes.data, bytes.size);
  }

  // The buffer as a list of int64.
  void push(int64_t value) { store(extend(8), value); }
  int64_t at(size_t index) const { return load<int64_t>(held_.data + 8 * index); }
  size_t count() const { return size_ / 8; }

 private:
  void grow(size_t size);

  // AddressSanitizer would take all of an allocation for valid, however little of it was asked for.
  void fence([[maybe_unused]] size_t usable) {
#ifdef STOKER_FENCED
    __asan_unpoison_memory_region(held_.data, usable);
    __asan_poison_memory_region(held_.data + usable, held_.capacity - usable);
#endif
  }

  std::shared_ptr<Pool> pool_;
  Allocation held_;
  size_t size_ = 0;
};

}  // namespace stoker
