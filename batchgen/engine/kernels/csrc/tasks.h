// Shares numbered tasks among the threads of a parallel region.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <vector>

// Each thread works through a range of its own, and then helps with the others'. So a thread mostly gets
// the same rows in one kernel as in the last, which are still in its cache, and knows which task is next.
class Tasks {
 public:
  Tasks(int64_t count, int threads) : ranges_(threads) {
    for (int thread = 0; thread < threads; ++thread) {
      ranges_[thread].next = count * thread / threads;
      ranges_[thread].end = count * (thread + 1) / threads;
    }
  }

  template <class Body>
  void run(Body body) {
    for (size_t turn = 0; turn < ranges_.size(); ++turn) {
      Range& range = ranges_[(omp_get_thread_num() + turn) % ranges_.size()];
      for (int64_t task; range.next.load(std::memory_order_relaxed) < range.end &&
                         (task = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;)
        body(task);
    }
  }

 private:
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Range> ranges_;
};
