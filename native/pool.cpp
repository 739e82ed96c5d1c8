#include "pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "linux.h"

namespace stoker {
namespace {

// Below this malloc recycles well. Above it we map pages, so that a freed buffer leaves the process.
constexpr size_t kSmallest = 64 << 10;
constexpr size_t kHugePage = 2 << 20;

// Eight sizes between powers of two, so that requests of nearly one size share buffers.
size_t round_up(size_t size) {
  size_t step = size < kSmallest ? 64 : size_t{1} << (60 - __builtin_clzll(size));
  // Whole huge pages are aligned by the kernel, and then fault in and translate far more cheaply.
  if (size >= kHugePage) step = std::max(step, kHugePage);
  return std::max<size_t>((size + step - 1) / step * step, 64);
}

Allocation allocate(size_t capacity) {
  void* data = nullptr;
  if (capacity < kSmallest) {
    if (posix_memalign(&data, 64, capacity)) throw std::bad_alloc();
  } else {
    data = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    if (capacity >= kHugePage) prefer_huge_pages(data, capacity);
  }
  return {static_cast<uint8_t*>(data), capacity};
}

}  // namespace

Allocation Pool::take(size_t size) {
  if (size > size_t{1} << 60) throw std::bad_alloc();
  const size_t capacity = round_up(size);
  if (capacity >= kSmallest) {
    std::lock_guard lock(mutex_);
    // Newest first: it is the likeliest to be in cache.
    for (size_t i = idle_.size(); i--;) {
      const Allocation found = idle_[i];
      if (found.capacity < capacity || found.capacity > capacity + capacity / 4) continue;
      idle_.erase(idle_.begin() + i);
      idle_bytes_ -= found.capacity;
      return found;
    }
  }
  return allocate(capacity);
}

void Pool::give(Allocation allocation) {
  if (allocation.capacity < kSmallest) return std::free(allocation.data);
  std::lock_guard lock(mutex_);
  idle_.push_back(allocation);
  idle_bytes_ += allocation.capacity;
  shrink_to(limit_);
}

size_t Pool::idle_bytes() {
  std::lock_guard lock(mutex_);
  return idle_bytes_;
}

void Pool::trim() {
  std::lock_guard lock(mutex_);
  shrink_to(0);
}

void Pool::close() {
  std::lock_guard lock(mutex_);
  shrink_to(limit_ = 0);
}

void Pool::shrink_to(size_t bytes) {
  auto kept = idle_.begin();
  for (; idle_bytes_ > bytes; ++kept) {
    munmap(kept->data, kept->capacity);
    idle_bytes_ -= kept->capacity;
  }
  idle_.erase(idle_.begin(), kept);
}

void Buffer::grow(size_t size) {
  const Allocation larger = pool_->take(std::max(size, 2 * held_.capacity));
  if (held_.data) {
    std::memcpy(larger.data, held_.data, size_);
    pool_->give(held_);
  }
  held_ = larger;
}

}  // namespace stoker
