// The likeliest clean text. It is found a window at a time, which bounds the memory.
#pragma once

#include "text/alphabets.h"
#include "text/changes.h"
#include "text/search.h"
#include "text/writer.h"

namespace imkern::text {

// In cells. The path through a window is final but for its last kAhead cells, where the next window
// takes it up. That one also sees the kBehind cells before.
constexpr int kWindow = 4096, kAhead = 512, kBehind = 256;

struct Task {
  const Knowledge& known;
  const Characters& characters;
  Given given;
  int caution;
  bool with_spans;
};

namespace decoder_detail {

// How many steps of a path are final, in a lattice that is complete up to `horizon`. They go half
// of the way at least, and end between two units if they can.
inline size_t final_steps(const Steps& path, const Lattice& lattice, int horizon) {
  const int way = horizon - lattice.first, last = horizon - std::min(kAhead, way / 4);
  size_t count = 1;
  while (path[count - 1].arc.end < lattice.first + way / 2) ++count;
  for (size_t next = count; next < path.size() && path[next].arc.end <= last; ++next)
    if (lattice.starts_unit(path[next].arc.end) || !lattice.starts_unit(path[count - 1].arc.end))
      count = next + 1;
  return count;
}

inline bool may_change(int64_t savings) { return savings > cost::kEnterDisguised; }

// Without `searches`, no arc changes anything.
inline Reading read(const Task& task, bool searches) {
  CellReader reader(task.characters, task.given, task.known.format >= 5);
  Writer writer(task.known.words, task.with_spans);
  Progress progress;
  Cells window;
  int64_t savings = 0, work = 0;
  int first = 0;
  for (bool is_last = false; !is_last;) {
    reader.fill(window, kWindow);
    Cells cells = window;
    work += read_alphabets(cells, task.known.words);
    Lattice lattice(task.known, cells, task.caution, first);
    const int horizon = searches ? add_changes(lattice) : lattice.size;
    is_last = reader.is_done() && horizon == lattice.size;
    // Most honest texts are spared the search.
    const bool is_whole = is_last && !first;
    const bool is_plain = !searches || (is_whole && !may_change(possible_savings(lattice, kNever)));
    Steps path = is_plain ? as_written(lattice, progress) : cheapest_path(lattice, progress);
    if (!is_last) path.resize(final_steps(path, lattice, horizon));
    for (const Step& step : path) writer.write(step.arc, cells), progress = step.after;
    work += lattice.steps + lattice.arcs.size();
    if (is_whole || path.empty()) break;
    const int end = path.back().arc.end;
    savings += possible_savings(lattice, end);
    first = std::min(end, kBehind);
    window.erase(window.begin(), window.begin() + end - first);
  }
  Reading reading = std::move(writer.reading);
  reading.cost = progress.cost;
  if (searches && first && !may_change(savings))  // as one window would have found at once
    reading = read(task, false);
  reading.work += work;
  return reading;
}

}  // namespace decoder_detail

inline Reading decode(const Task& task) { return decoder_detail::read(task, true); }

}  // namespace imkern::text
