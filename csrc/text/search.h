// The cheapest way through a lattice: Viterbi's search over the arcs, the modes and the last word.
#pragma once

#include <limits>

#include "text/lattice.h"

namespace imkern::text {

// All that the rest of a text needs to know of a path.
struct Progress {
  int64_t cost = 0;
  int word = -1, mode = kHonest;  // `word` is the last that the path has
};

struct Step {
  Arc arc;
  Progress after;
};

using Steps = std::vector<Step>;

// The path that changes nothing.
inline Steps as_written(const Lattice& lattice, Progress progress) {
  Steps path;
  for (size_t unit = 0; unit < lattice.units; ++unit) {
    progress.cost += lattice.arcs[unit].costs[kHonest];
    path.push_back({lattice.arcs[unit], progress});
  }
  return path;
}

// It reorders the lattice's arcs.
inline Steps cheapest_path(Lattice& lattice, Progress start) {
  struct State : Progress {
    int arc = -1, before = -1;  // `before` is a state
  };
  constexpr int kEntries[kModes] = {cost::kLeave, cost::kEnterDisguised, cost::kEnterForeign};
  constexpr State kNone{{std::numeric_limits<int64_t>::max() / 2}};
  std::vector<Arc>& arcs = lattice.arcs;
  std::stable_sort(arcs.begin(), arcs.end(),
                   [](const Arc& a, const Arc& b) { return a.end < b.end; });
  if (arcs.empty()) return {};
  std::vector<State> states{{start}}, found;
  std::vector<std::pair<int, int>> ending(lattice.size + 1);  // the states at each cell
  ending[lattice.first] = {0, 1};
  const auto extend = [&](int number) {
    const Arc& arc = arcs[number];
    const bool is_space = arc.form == Arc::kSpace || lattice.cells[arc.start].kind == kSpace;
    State best[kModes] = {kNone, kNone, kNone};
    int last = -1, bonus = 0;
    for (int from = ending[arc.start].first; from < ending[arc.start].second; ++from) {
      const State& state = states[from];
      if (is_space && arc.costs[state.mode] < kNever) {  // which changes neither word nor mode
        found.push_back(
            {{state.cost + arc.costs[state.mode], state.word, state.mode}, number, from});
        continue;
      }
      if (state.word != last) bonus = lattice.known.words.bonus(last = state.word, arc.word);
      for (int mode = 0; mode < kModes; ++mode) {
        const int64_t cost =
            state.cost + (mode != state.mode) * kEntries[mode] + arc.costs[mode] - bonus;
        const bool allowed = arc.costs[mode] < kNever || arc.form == Arc::kAsWritten;
        if (allowed && cost < best[mode].cost) best[mode] = {{cost, arc.word, mode}, number, from};
      }
    }
    for (const State& state : best)
      if (state.cost < kNone.cost) found.push_back(state);
  };
  // A state stays only if its word or its mode could still make it the cheapest.
  const auto keep = [&] {
    constexpr size_t kMostStates = 12;
    const size_t first = states.size();
    int64_t least[kModes] = {kNone.cost, kNone.cost, kNone.cost};
    for (const State& state : found) least[state.mode] = std::min(least[state.mode], state.cost);
    bool led[kModes] = {};
    const int64_t lowest = *std::min_element(least, least + kModes);
    for (const State& state : found) {
      const bool leads = state.cost == least[state.mode] && !led[state.mode];
      const bool near = state.word >= 0 && state.cost < least[state.mode] + cost::kMostBonus;
      const bool has_room = states.size() - first < kMostStates;
      if ((leads || (near && has_room)) && state.cost <= lowest + kEntries[state.mode])
        states.push_back(state);
      led[state.mode] |= leads;
    }
  };
  for (int number = 0; number < int(arcs.size());) {
    const int end = arcs[number].end;
    for (found.clear(); number < int(arcs.size()) && arcs[number].end == end; ++number)
      extend(number);
    ending[end].first = states.size(), keep(), ending[end].second = states.size();
  }
  const auto by_cost = [](const State& a, const State& b) { return a.cost < b.cost; };
  const auto last = std::min_element(states.begin() + ending.back().first, states.end(), by_cost);
  Steps path;
  for (const State* at = &*last; at->arc >= 0; at = &states[at->before])
    path.push_back({arcs[at->arc], *at});
  return {path.rbegin(), path.rend()};
}

// What the changes that start before `end` could save together in a disguised text. It is kNever
// if one of them may pay in an honest text.
inline int64_t possible_savings(const Lattice& lattice, int end) {
  constexpr int kContext = 20;
  int64_t savings = 0;
  for (const Arc& arc : lattice.arcs) {
    if (arc.form == Arc::kAsWritten || arc.start >= end || !lattice.starts_unit(arc.end)) continue;
    const int unchanged = lattice.honest[arc.end] - lattice.honest[arc.start];
    if (!lattice.starts_unit(arc.start) || arc.costs[kHonest] < unchanged + kContext) return kNever;
    savings += std::max(unchanged - arc.costs[kDisguised], 0);
  }
  return savings;
}

}  // namespace imkern::text
