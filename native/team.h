// Threads that share numbered tasks with their caller. They start when first needed and end with the team.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stoker {

class Team {
 public:
  // `member` is below size(), and no two tasks that run at once have the same.
  using Task = std::function<void(size_t number, size_t member)>;

  explicit Team(size_t size) : size_(size) {}
  ~Team();
  size_t size() const { return size_; }

  // Runs tasks 0 to count - 1, which take about `nanoseconds` in all. One caller at a time.
  void run(size_t count, double nanoseconds, const Task& task);

 private:
  void serve(size_t member);
  void work(size_t member, std::unique_lock<std::mutex>& lock);

  const size_t size_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const Task* task_ = nullptr;
  size_t count_ = 0, claimed_ = 0, done_ = 0;
  std::exception_ptr error_;
  bool closing_ = false;
};

}  // namespace stoker
