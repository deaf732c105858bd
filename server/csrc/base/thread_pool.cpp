#include "base/thread_pool.h"

#include <chrono>

#include "base/simd.h"

namespace graft::GRAFT_VARIANT {
namespace {

// Long enough to bridge the serial parts of a step, short enough to leave an idle core alone.
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kIdleFetchBytes = 128 << 10;

template <class Condition>
bool spin_until(Condition met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (met()) return true;
      spin_pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(task, index);
    return;
  }
  task_ = task;
  call_ = call;
  const int64_t threads = shares_.size();
  for (int64_t thread = 0; thread < threads; ++thread) {
    shares_[thread].next.store((count * thread + threads - 1) / threads, std::memory_order_relaxed);
    shares_[thread].end = (count * (thread + 1) + threads - 1) / threads;
  }
  ++job_;
  if (sleeping_ > 0) {
    mutex_.lock();
    mutex_.unlock();
    wake_.notify_all();
  }
  drain(0);
  ++job_;
  while (!spin_until([&] { return working_ == 0; })) std::this_thread::yield();
}

void ThreadPool::drain(int thread) {
  for (size_t offset = 0; offset < shares_.size(); ++offset) {
    Share& share = shares_[(thread + offset) % shares_.size()];
    for (int index; (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
      call_(task_, index);
    }
  }
}

void ThreadPool::work(int thread) {
  unsigned job = 0, done = 0;
  const auto called = [&] {
    job = job_;
    return (job % 2 == 1 && job != done) || stopping_;
  };
  const std::byte *from = nullptr, *next = nullptr;
  while (!stopping_) {
    if (const std::byte* upcoming = upcoming_; thread == 1 && upcoming != from) from = next = upcoming;
    for (; from && next < from + kIdleFetchBytes && !called(); next += kCacheLine) prefetch(next);
    if (!spin_until(called)) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      if (!called()) wake_.wait(lock);
      --sleeping_;
      continue;
    }
    // Announce first, then check: either the caller waits for us, or we see that the job is over.
    ++working_;
    if (job % 2 == 1 && job_ == job) drain(thread);
    --working_;
    done = job;
  }
}

}  // namespace graft::GRAFT_VARIANT
