// The likeliest clean text: Viterbi's search over the arcs, the modes and the last word.
#pragma once

#include <limits>

#include "text/changes.h"

namespace imkern::text {

struct Reading {
  std::u32string text;
  std::vector<int> starts, ends;  // for each character, its span in the given text
  int64_t cost = 0;
};

namespace decoder_detail {

struct State {
  int64_t cost;
  int word, mode, arc, before;  // `before` is a state, and `word` the last that the path has
};

// The arcs of the cheapest path, in order.
inline std::vector<Arc> cheapest_path(Lattice& lattice, int64_t& total) {
  constexpr int kEntries[kModes] = {cost::kLeave, cost::kEnterDisguised, cost::kEnterForeign};
  constexpr State kNone{std::numeric_limits<int64_t>::max() / 2};
  std::vector<Arc>& arcs = lattice.arcs;
  std::stable_sort(arcs.begin(), arcs.end(),
                   [](const Arc& a, const Arc& b) { return a.end < b.end; });
  std::vector<State> states{{0, -1, kHonest, -1, -1}}, found;
  states.reserve(2 * arcs.size());
  std::vector<std::pair<int, int>> ending(lattice.size + 1);  // the states at each cell
  ending[0] = {0, 1};
  const auto extend = [&](int number) {
    const Arc& arc = arcs[number];
    const bool is_space = arc.form == Arc::kSpace || lattice.cells[arc.start].kind == kSpace;
    State best[kModes] = {kNone, kNone, kNone};
    int last = -1, bonus = 0;
    for (int from = ending[arc.start].first; from < ending[arc.start].second; ++from) {
      const State& state = states[from];
      if (is_space && arc.costs[state.mode] < kNever) {  // which changes neither word nor mode
        found.push_back({state.cost + arc.costs[state.mode], state.word, state.mode, number, from});
        continue;
      }
      if (state.word != last) bonus = lattice.known.words.bonus(last = state.word, arc.word);
      for (int mode = 0; mode < kModes; ++mode) {
        const int64_t cost =
            state.cost + (mode != state.mode) * kEntries[mode] + arc.costs[mode] - bonus;
        const bool allowed = arc.costs[mode] < kNever || arc.form == Arc::kAsWritten;
        if (allowed && cost < best[mode].cost) best[mode] = {cost, arc.word, mode, number, from};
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
  total = last->cost;
  std::vector<Arc> path;
  for (const State* at = &*last; at->arc >= 0; at = &states[at->before])
    path.push_back(arcs[at->arc]);
  return {path.rbegin(), path.rend()};
}

// False if the changes together cannot pay for reading the text as a disguised one, and none pays
// in an honest text. Most honest texts are thus spared the search.
inline bool may_change(const Lattice& lattice, size_t units) {
  constexpr int kContext = 20;
  int gains = 0;
  for (auto arc = lattice.arcs.begin() + units; arc != lattice.arcs.end(); ++arc) {
    if (arc->form == Arc::kAsWritten || !lattice.starts_unit(arc->end)) continue;
    if (!lattice.starts_unit(arc->start)) return true;
    const int as_written = lattice.honest[arc->end] - lattice.honest[arc->start];
    if (arc->costs[kHonest] < as_written + kContext) return true;
    gains += std::max(as_written - arc->costs[kDisguised], 0);
  }
  return gains > cost::kEnterDisguised;
}

class Writer {
 public:
  explicit Writer(const Lattice& lattice) : lattice_(lattice), cells_(lattice.cells) {}

  Reading written(const std::vector<Arc>& path) {
    const Arc* before = nullptr;
    for (const Arc& arc : path) {
      if (before && are_apart(*before, arc))
        add(U' ', cells_[arc.start].origin, cells_[arc.start].origin);
      if (arc.form == Arc::kSpace)
        add(U' ', cells_[arc.start].origin, cells_[arc.end - 1].origin + 1);
      else if (arc.form == Arc::kWord) add_word(arc);
      else add_cells(arc);
      before = &arc;
    }
    return std::move(reading_);
  }

 private:
  void add(char32_t c, int start, int end) {
    reading_.text += c, reading_.starts.push_back(start), reading_.ends.push_back(end);
  }

  bool is_word(const Arc& arc) const {
    return arc.form == Arc::kAsWritten ? cells_[arc.start].in_word() : arc.form != Arc::kSpace;
  }

  bool are_apart(const Arc& first, const Arc& second) const {
    const bool changed = first.form != Arc::kAsWritten || second.form != Arc::kAsWritten;
    const bool is_clitic = second.word >= 0 && lattice_.known.words[second.word].text[0] == U'\'';
    return changed && is_word(first) && is_word(second) && !is_clitic;
  }

  void add_cells(const Arc& arc) {
    for (int at = arc.start; at < arc.end; ++at)
      if (const Cell& cell = cells_[at];
          cell.shown && (arc.form == Arc::kAsWritten || (cell.in_word() && cell.kind != kMark)))
        add(cell.shown, cell.origin, cell.origin + 1);
  }

  // In the case of its cells. Its letters share out their span evenly.
  void add_word(const Arc& arc) {
    int upper = 0, lower = 0;
    for (int at = arc.start; at < arc.end; ++at)
      if (cells_[at].kind <= kAccented && !cells_[at].is_hidden)
        ++(cells_[at].is_upper ? upper : lower);
    const Text word = lattice_.known.words[arc.word].text;
    const int64_t size = word.size(), first = cells_[arc.start].origin;
    const int64_t span = cells_[arc.end - 1].origin + 1 - first;
    for (int i = 0; i < size; ++i) {
      const bool capital = (upper > 1 && !lower) || (i == 0 && cells_[arc.start].is_upper);
      const int start = first + span * i / size, end = first + span * (i + 1) / size;
      add(capital && is_ascii_letter(word[i]) ? word[i] - 32 : word[i], start,
          std::max(end, start + 1));
    }
  }

  const Lattice& lattice_;
  const Cells& cells_;
  Reading reading_;
};

}  // namespace decoder_detail

// The characters of the spans in `kept`, which are in order, are left as they are.
inline Reading decode(const Knowledge& known, Cells cells,
                      const std::vector<std::pair<int, int>>& kept, int caution) {
  auto span = kept.begin();
  for (Cell& cell : cells) {
    while (span != kept.end() && span->second <= cell.origin) ++span;
    cell.is_protected = span != kept.end() && span->first <= cell.origin;
  }
  Lattice lattice(known, cells, caution);
  const size_t units = lattice.arcs.size();
  add_changes(lattice);
  int64_t cost = lattice.honest.back();
  if (decoder_detail::may_change(lattice, units))
    lattice.arcs = decoder_detail::cheapest_path(lattice, cost);
  else lattice.arcs.resize(units);
  Reading reading = decoder_detail::Writer(lattice).written(lattice.arcs);
  reading.cost = cost;
  return reading;
}

}  // namespace imkern::text
