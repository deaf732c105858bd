// The kernels' threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace graft::GRAFT_VARIANT {

// The caller works too, and takes over the share of a worker that has not started. Unlike at an
// OpenMP barrier, a step therefore does not wait for a core that the router or a client is using.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Runs task(0) ... task(count - 1), a contiguous share on each thread. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); });
  }

  // The same for rows of `width` numbers, grouped until a task is worth handing over.
  template <class Task>
  void run_rows(int rows, int width, const Task& task) {
    const int group = std::max(1, 4096 / std::max(width, 1));
    run((rows + group - 1) / group, [&](int index) {
      for (int row = index * group; row < std::min(rows, (index + 1) * group); ++row) task(row);
    });
  }

  // Has the first worker start on the memory that a later job will read, while it waits for that job.
  void fetch_when_idle(const std::byte* from) { upcoming_.store(from, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void*, int);
  struct alignas(128) Share {
    std::atomic<int> next;
    int end;
  };

  void run(int count, const void* task, Call call);
  void drain(int thread);
  void work(int thread);

  std::vector<Share> shares_;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  // Odd while a job is open to workers.
  alignas(128) std::atomic<unsigned> job_ = 0;
  alignas(128) std::atomic<int> working_ = 0;
  std::atomic<const std::byte*> upcoming_ = nullptr;
  std::atomic<int> sleeping_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

}  // namespace graft::GRAFT_VARIANT
