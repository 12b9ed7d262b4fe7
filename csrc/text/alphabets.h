// English in an alphabet of other glyphs, as generators of "fancy text" write it.
//
// Format 4 gives no character a script, so nothing here applies to it.
#pragma once

#include <map>
#include <unordered_set>

#include "text/cipher.h"

namespace imkern::text {

namespace alphabets_detail {

// A run of letters, glyphs and marks that has a glyph.
struct Run {
  int start, end;
  std::vector<const Cell*> cells;  // without the marks
  int glyphs = 0, rare = 0;
  int mixings = 0;      // changes of script, such as no language has within a word
  int script = kLatin;  // of its last glyph that is not Latin

  bool is_odd() const { return cells.size() > 1 && (mixings || 2 * rare > glyphs); }
};

inline bool is_glyph(const Cell& cell) { return cell.script && cell.kind != kLetter; }

inline void count(Run& run) {
  int beside_latin = 0;  // honest text has one such change, as in "μm", or any in East Asia
  for (size_t i = 0; i < run.cells.size(); ++i) {
    const Cell& cell = *run.cells[i];
    run.glyphs += is_glyph(cell), run.rare += cell.is_rare;
    if (cell.script != kLatin) run.script = cell.script;
    const auto [low, high] = std::minmax(cell.script, run.cells[i ? i - 1 : 0]->script);
    if (low != high && low != kLatin) ++run.mixings;
    else if (low != high && high != kEastAsian) ++beside_latin;
  }
  run.mixings += std::max(beside_latin - 1, 0);
}

inline std::vector<Run> runs_of(const Cells& cells) {
  std::vector<Run> runs;
  const int size = cells.size();
  const auto belongs = [&](int at) { return cells[at].script && cells[at].spared < kDotted; };
  for (int start = 0, end; start < size; start = std::max(end, start + 1)) {
    bool has_glyph = false;
    for (end = start; end < size && (belongs(end) || (end > start && cells[end].kind == kMark));)
      has_glyph |= cells[end].kind != kMark && is_glyph(cells[end]), ++end;
    if (!has_glyph) continue;
    Run& run = runs.emplace_back(Run{start, end});
    for (int at = start; at < end; ++at)
      if (cells[at].kind != kMark) run.cells.push_back(&cells[at]);
    count(run);
  }
  return runs;
}

// The runs that may share an alphabet, by their script. The odd ones are under kNoScript, with any
// that consists mostly of their glyphs.
inline std::map<int, std::vector<const Run*>> grouped(const std::vector<Run>& runs) {
  std::unordered_set<char32_t> odd;
  for (const Run& run : runs)
    for (const Cell* cell : run.cells)
      if (run.is_odd() && is_glyph(*cell)) odd.insert(cell->shown);
  std::map<int, std::vector<const Run*>> groups;
  for (const Run& run : runs) {
    const auto is_shared = [&](const Cell* cell) { return odd.count(cell->shown); };
    if (2 * std::count_if(run.cells.begin(), run.cells.end(), is_shared) >= run.glyphs)
      groups[kNoScript].push_back(&run);
    else if (run.script != kLatin) groups[run.script].push_back(&run);
  }
  return groups;
}

// A glyph that no known word had is read by its shape. Such alphabets have no capitals.
inline void replace(Cells& cells, const Run& run, const Cipher::Solution& solution) {
  const auto is_mapped = [&](const Cell* cell) { return solution.letter_of(cell->shown); };
  if (2 * std::count_if(run.cells.begin(), run.cells.end(), is_mapped) < run.glyphs) return;
  for (int at = run.start; at < run.end; ++at) {
    Cell& cell = cells[at];
    const char mapped = solution.letter_of(cell.shown);
    const char32_t letter = cell.kind == kLetter ? cell.lower : mapped ? mapped : cell.letters[0];
    if (cell.kind == kMark) cell.shown = 0;
    else if (letter) cell = {kLetter, letter, letter, {}, cell.origin};
    cell.spared = kFree;
  }
}

}  // namespace alphabets_detail

// Puts letters in the place of the glyphs that spell English. Returns the steps that it took.
inline int64_t read_alphabets(Cells& cells, const Vocabulary& known) {
  using namespace alphabets_detail;
  // Honest text in one script is common, so it gets a narrower search, or none if it has more
  // glyphs than an alphabet with a few capitals.
  constexpr size_t kOddWidth = 1500, kWidth = 900, kMostInOneScript = 34, kMostGroups = 4;
  constexpr size_t kFewestGlyphs = 3, kShortestOdd = 4;  // the lattice reads a few look-alikes
  const std::vector<Run> runs = runs_of(cells);
  int64_t steps = 0;
  size_t searches = 0;
  for (const auto& [script, group] : grouped(runs)) {
    Cipher cipher(known);
    for (const Run* run : group)
      cipher.add(run->cells,
                 cost::kMixing * std::min(run->mixings, 2) * (run->cells.size() >= kShortestOdd));
    if (cipher.glyphs() < kFewestGlyphs || (script && cipher.glyphs() > kMostInOneScript)) continue;
    if (++searches > kMostGroups) break;
    const Cipher::Solution solution = cipher.solve(script ? kWidth : kOddWidth);
    steps += cipher.steps;
    if (solution.gain > cost::kEnterAlphabet && solution.letters.size() >= kFewestGlyphs)
      for (const Run* run : group) replace(cells, *run, solution);
  }
  return steps;
}

}  // namespace imkern::text
