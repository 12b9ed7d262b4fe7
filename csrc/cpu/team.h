// Threads that stay together over many parallel steps, and spin between them.
//
// Each starts on its own run of a step's tasks, and then helps with the others' runs. So it streams
// through neighbouring memory, meets the same rows and weights again, and a slow one delays little.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace imkern::cpu {

class Team {
 public:
  using Task = void (*)(void* body, int64_t task);

  // Calls lead(team) on this thread, while up to `count - 1` others serve the team.
  template <class Lead>
  static void gather(int count, Lead lead) {
    Team team(count);
#pragma omp parallel num_threads(count)
    if (omp_get_thread_num() == 0) {
      team.size_ = omp_get_num_threads();
      lead(team);
      team.task_ = nullptr;
      team.step_.fetch_add(1, std::memory_order_release);
    } else {
      team.serve(omp_get_thread_num());
    }
  }

  // One step. With no team, the threads gather for it alone.
  static void run(Team* team, int count, int64_t tasks, void* body, Task task) {
    if (tasks < 2 || count < 2) {
      for (int64_t i = 0; i < tasks; ++i) task(body, i);
    } else if (team) {
      team->lead(tasks, body, task);
    } else {
#pragma omp parallel for schedule(dynamic) num_threads(count)
      for (int64_t i = 0; i < tasks; ++i) task(body, i);
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  explicit Team(int count) : runs_(count) {}

  // Yields after a while, since the thread that is awaited may need this core.
  template <class Ready>
  static void await(Ready ready) {
    for (int64_t spins = 0; !ready(); ++spins) {
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  void lead(int64_t tasks, void* body, Task task) {
    for (int i = 0; i < size_; ++i) {
      runs_[i].next.store(tasks * i / size_, std::memory_order_relaxed);
      runs_[i].end = tasks * (i + 1) / size_;
    }
    body_ = body, task_ = task;
    busy_.store(size_ - 1, std::memory_order_relaxed);
    step_.fetch_add(1, std::memory_order_release);
    work(0);
    await([&] { return busy_.load(std::memory_order_acquire) == 0; });
  }

  void serve(int member) {
    for (int64_t done = 0;; ++done) {
      await([&] { return step_.load(std::memory_order_acquire) != done; });
      if (!task_) return;
      work(member);
      busy_.fetch_sub(1, std::memory_order_release);
    }
  }

  void work(int member) {
    for (int i = 0; i < size_; ++i) {
      Run& run = runs_[(member + i) % size_];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
        if (task < run.end) task_(body_, task);
      }
    }
  }

  std::vector<Run> runs_;
  int size_ = 1;
  void* body_ = nullptr;
  Task task_ = nullptr;
  alignas(64) std::atomic<int64_t> step_{0};
  alignas(64) std::atomic<int> busy_{0};
};

}  // namespace imkern::cpu
