#include "team.h"

#include <algorithm>
#include <system_error>
#include <utility>

namespace stoker {
namespace {

// Waking a thread for less work than this gains nothing.
constexpr double kLeastNanoseconds = 40'000;

}  // namespace

Team::~Team() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Team::run(size_t count, double nanoseconds, const Task& task) {
  const size_t wanted = std::min({size_, count, size_t(nanoseconds / kLeastNanoseconds)});
  try {
    while (threads_.size() + 1 < wanted) threads_.emplace_back(&Team::serve, this, threads_.size() + 1);
  } catch (const std::system_error&) {
    // Fewer threads give the same result.
  }
  std::unique_lock lock(mutex_);
  task_ = &task, count_ = count, claimed_ = done_ = 0;
  for (size_t woken = 1; woken < wanted; ++woken) posted_.notify_one();
  work(0, lock);
  // This waits for tasks and not for threads, so one that finds no free core delays nobody.
  finished_.wait(lock, [&] { return done_ == count_; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Team::serve(size_t member) {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    work(member, lock);
    if (!closing_) posted_.wait(lock);
  }
}

void Team::work(size_t member, std::unique_lock<std::mutex>& lock) {
  while (claimed_ < count_) {
    const size_t number = claimed_++;
    std::exception_ptr error;
    lock.unlock();
    try {
      (*task_)(number, member);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) error_ = error;
    if (++done_ == count_) finished_.notify_one();
  }
}

}  // namespace stoker
