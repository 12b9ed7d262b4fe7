// Threads that stay together over many parallel steps, and spin between them.
//
// A team has a leader, who goes through the steps. Each member starts on its own run of a step's
// tasks, and then helps with the others' runs. So it streams through neighbouring memory and meets
// the same rows and weights again. A step waits only for the members who came to it, and those of a
// team that has finished join another, so a slow thread delays little.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

namespace imkern::cpu {

class Team {
 public:
  using Task = void (*)(void* body, int64_t task);

  explicit Team(int size) : runs_(size) {}

  // Calls lead(team, its number) for each of `count` teams. It must not throw.
  template <class Lead>
  static void gather(int threads, int count, Lead lead) {
    std::deque<Team> teams;
    for (int i = 0; i < count; ++i) teams.emplace_back((threads + count - 1 - i) / count);
#pragma omp parallel num_threads(threads)
    {
      const int thread = omp_get_thread_num();
      // OpenMP may give fewer threads than were asked for.
      for (int i = thread; i < count; i += omp_get_num_threads()) {
        lead(teams[i], i);
        teams[i].done_.store(true, std::memory_order_relaxed);
      }
      for (int i = 0; i < count; ++i) teams[(thread + i) % count].serve(thread / count);
    }
  }

  // The task at which a member starts, and the member whose run holds a task.
  static int64_t first_task(int64_t member, int64_t tasks, int size) {
    return tasks * member / size;
  }
  static int64_t owner(int64_t task, int64_t tasks, int size) {
    return ((task + 1) * size - 1) / tasks;
  }

  // One step. With no team, the threads gather for it alone.
  static void run(Team* team, int threads, int64_t tasks, void* body, Task task) {
    if (tasks < 2 || (!team && threads < 2)) {
      for (int64_t i = 0; i < tasks; ++i) task(body, i);
    } else if (!team) {
      gather(threads, 1, [&](Team& gathered, int) { gathered.lead(tasks, body, task); });
    } else {
      team->lead(tasks, body, task);
    }
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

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

  // Of the leader who closes a step and a member who comes to it, at least one sees the other:
  // each writes its own atomic and then reads the other's, in sequential consistency.
  void lead(int64_t tasks, void* body, Task task) {
    const int size = runs_.size();
    for (int i = 0; i < size; ++i) {
      runs_[i].next.store(first_task(i, tasks, size), std::memory_order_relaxed);
      runs_[i].end = first_task(i + 1, tasks, size);
    }
    body_ = body, task_ = task;
    open_.store(++steps_, std::memory_order_release);
    work(0);
    open_.store(0);
    await([&] { return present_.load() == 0; });
  }

  void serve(int member) {
    for (int64_t served = 0, step = 0;; served = step) {
      await([&] {
        step = open_.load(std::memory_order_relaxed);
        return step > served || done_.load(std::memory_order_relaxed);
      });
      if (step <= served) return;
      ++present_;
      if (open_.load() == step) work(member);
      --present_;
    }
  }

  void work(int member) {
    for (size_t i = 0; i < runs_.size(); ++i) {
      Run& run = runs_[(member + i) % runs_.size()];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
        if (task < run.end) task_(body_, task);
      }
    }
  }

  std::vector<Run> runs_;
  void* body_ = nullptr;
  Task task_ = nullptr;
  int64_t steps_ = 0;
  alignas(64) std::atomic<int64_t> open_{0};  // the number of the step that takes members, or 0
  std::atomic<bool> done_{false};
  alignas(64) std::atomic<int> present_{0};
};

}  // namespace imkern::cpu
