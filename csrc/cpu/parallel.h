// Threads, from the OpenMP pool that torch uses too, so that the two never compete for cores.
#pragma once

#include <algorithm>
#include <cstdint>

#include "contract.h"
#include "cpu/team.h"

namespace imkern::cpu {

struct Threads {
  int count;
  Team* team = nullptr;  // if they are already gathered
};

// Runs body(task) for each task. No result may depend on which thread runs a task.
template <class Body>
void parallel_tasks(Threads threads, int64_t tasks, Body body) {
  Team::run(threads.team, threads.count, tasks, &body,
            [](void* body, int64_t task) { (*static_cast<Body*>(body))(task); });
}

// Runs body(row) for each row, in tasks large enough to be worth handing out.
template <class Body>
void parallel_rows(Threads threads, int64_t rows, int64_t width, Body body) {
  const int64_t elements = threads.team ? 4096 : 16384;
  const int64_t chunk = ceil_div(elements, std::max<int64_t>(width, 1));
  parallel_tasks(threads, ceil_div(rows, chunk), [&](int64_t task) {
    for (int64_t row = task * chunk; row < std::min(rows, (task + 1) * chunk); ++row) body(row);
  });
}

}  // namespace imkern::cpu
