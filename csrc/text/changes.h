// All the arcs that change a text.
#pragma once

#include "text/slips.h"

namespace imkern::text {

namespace changes_detail {

inline bool connects(const Lattice& lattice, int at) {
  return at >= 0 && at < lattice.size &&
         Text(U"._/\\@#=").find(lattice.cells[at].shown) != Text::npos;
}

// Slips, for each run of letters and digits that has an unknown word or a digit inside.
inline void add_slips(Lattice& lattice, int horizon) {
  const Cells& cells = lattice.cells;
  std::vector<int> best(lattice.size, kNever);  // of the words that start there and end with a run
  for (const Arc& arc : lattice.arcs)
    if (arc.form == Arc::kWord && !lattice.in_word(arc.end))
      best[arc.start] = std::min(best[arc.start], arc.costs[kDisguised]);
  for (int start = 0, end; start < horizon; start = end + 1) {
    int letters = 0;
    bool suspect = false, is_kept = false;
    for (end = start; lattice.in_word(end); ++end) {
      letters += cells[end].kind == kLetter, is_kept |= cells[end].is_kept();
      suspect |= lattice.is_unknown[end] ||
                 (cells[end].kind == kDigit && letters && lattice.in_word(end + 1));
    }
    if (!suspect || is_kept || letters < 2 || !lattice.may_change(start, end) ||
        lattice.known.words.find(lattice.lower(start, end)) >= 0)
      continue;
    const bool tagged = start && (cells[start - 1].shown == U'@' || cells[start - 1].shown == U'#');
    const bool in_name = tagged || (connects(lattice, start - 1) && lattice.in_word(start - 2)) ||
                         (connects(lattice, end) && lattice.in_word(end + 1));
    Slips(lattice, start, end, in_name ? price::kOnlyIfDisguised : Price{}, best[start]).add();
  }
}

// Single letters or digits with the same gap between them, which spell no known word, or are
// initials. The arcs from `own` on are those of the words that start there.
inline void add_spaced_out(Lattice& lattice, int start, size_t own) {
  constexpr int kMost = 24, kMostMistyped = 12, kLongestGap = 4;
  const Cells& cells = lattice.cells;
  const auto single = [&](int at) {
    return at < lattice.size && !cells[at].is_kept() && !lattice.in_word(at + 1) &&
           (cells[at].kind == kLetter || cells[at].kind == kDigit);
  };
  if (lattice.in_word(start - 1) || !single(start)) return;
  int period = 2, count = 1, end = start + 1;
  while (period <= kLongestGap && !lattice.in_word(start + period)) ++period;
  const bool digits = cells[start].kind == kDigit;
  const auto goes_on = [&] {
    bool same = single(end - 1 + period) && (cells[end - 1 + period].kind == kDigit) == digits;
    for (int i = 1; same && i < period; ++i)
      same = cells[end - 1 + i].shown == cells[start + i].shown;
    return same;
  };
  while (count <= kMost && goes_on()) ++count, end += period;
  const bool dotted = period == 2 && end < lattice.size && cells[end].shown == U'.' &&
                      cells[start + 1].shown == U'.';
  if (dotted && !digits && (count == 2 || count == 3) && !lattice.in_word(end + 1) &&
      !(start > 1 && cells[start - 1].shown == U'.'))
    lattice.arcs.push_back(
        {start, end + 1, Arc::kAsWritten, -1, {cost::kInitials, cost::kInitials, cost::kInitials}});
  if (count > kMost || count < (digits ? 2 : 3)) return;
  if (digits) {  // it gains too little to make a list of numbers look disguised
    const int cost = lattice.honest[end] - lattice.honest[start] - count;
    return lattice.add_change(start, end, Arc::kCompact, -1, cost, price::kOnlyIfDisguised);
  }
  Price price = price::kSpacing + (count < 5 ? price::kOnlyIfDisguised : Price{});
  for (int i = 2; i < count; ++i) price += price::kSameGap;
  const int cost = lattice.unknown_cost(start, end) + lattice.caution;
  lattice.add_change(start, end, Arc::kCompact, -1, cost, price);
  const int before = start - period;  // each start in a run would try the same slips
  const auto spells_it = [&](const Arc& arc) { return arc.end == end && arc.word >= 0; };
  if (count >= 5 && count <= kMostMistyped &&
      !(before >= 0 && single(before) && !lattice.in_word(before - 1)) &&
      std::none_of(lattice.arcs.begin() + own, lattice.arcs.end(), spells_it))
    Slips(lattice, start, end, price).add();
}

// An unknown word with a mark on nearly every letter, which no language has.
inline void add_unmarked(Lattice& lattice, int start) {
  if (!lattice.is_unknown[start] || !lattice.starts_unit(start)) return;
  const int end = lattice.unit_end[start], letters = lattice.lower(start, end, true).size();
  const int marks = end - start - letters;
  if (letters < 4 || marks < letters - 1) return;
  const int cost = lattice.unknown_cost(start, end) - marks * cost::kAccent + lattice.caution;
  lattice.add_change(start, end, Arc::kCompact, -1, cost, price::kLookAlike, kGuarded);
}

// Pictures that stand for spaces, and a symbol that does so several times in a row.
inline void add_symbols_for_spaces(Lattice& lattice) {
  constexpr size_t kFewestSymbols = 5, kFewestPictures = 3;
  const Cells& cells = lattice.cells;
  std::vector<std::pair<int, int>> run, pictures;
  const auto add = [&](std::vector<std::pair<int, int>>& gaps, size_t fewest) {
    const Price price =
        price::kSymbolForSpace + (gaps.size() < fewest ? price::kOnlyIfDisguised : Price{});
    if (gaps.size() + 2 >= fewest)
      for (const auto& [start, end] : gaps)
        lattice.add_change(start, end, Arc::kSpace, -1, 0, price);
    gaps.clear();
  };
  const auto end_run = [&] { add(run, kFewestSymbols); };
  for (int at = 0, end; at < lattice.size; at = end) {
    const Cell& cell = cells[at];
    for (end = lattice.unit_end[at];
         cell.kind == kPicture && end < lattice.size && cells[end].kind == kPicture;)
      end = lattice.unit_end[end];
    const bool between =
        at && end < lattice.size && cells[at - 1].kind != kSpace && cells[end].kind != kSpace;
    if (cell.kind == kSpace || cell.is_kept()) end_run();
    if (cell.kind == kSpace) add(pictures, kFewestPictures);
    if (!between || cell.is_kept()) continue;
    if (cell.kind == kPicture) pictures.push_back({at, end});
    const bool beside_letter = cells[at - 1].is_latin() || cells[end].is_latin();
    if (cell.kind != kSymbol || cell.lower == U'\'' || !beside_letter || !lattice.in_word(end))
      continue;
    if (!run.empty() && cells[run.back().first].shown != cell.shown) end_run();
    run.push_back({at, end});
  }
  end_run(), add(pictures, kFewestPictures);
}

// Any piece of an overlong word may stand alone.
inline void add_overlong(Lattice& lattice, int start) {
  constexpr int kPiece = 8;
  const int last = lattice.unit_end[start];
  int first = start;
  while (!lattice.starts_unit(first) && last - first <= kOverlong) --first;
  if (last - first <= kOverlong || !lattice.cells[start].is_latin()) return;
  for (int end = start + 1; end <= std::min(start + kPiece, last); ++end)
    lattice.add_change(start, end, Arc::kCompact, -1, cost::kOtherLetter * (end - start),
                       price::kJoin);
}

}  // namespace changes_detail

// Returns the cell up to which it has added them. That is the last, unless they are too many: a run
// such as "(*(*" can be read in hundreds of ways at each cell.
inline int add_changes(Lattice& lattice) {
  using namespace changes_detail;
  constexpr size_t kMostArcs = 250000;
  DisguisedWords words(lattice);
  std::vector<bool> reached(lattice.size + 1);
  reached[lattice.first] = true;
  int start = lattice.first;
  for (; start < lattice.size && lattice.arcs.size() < kMostArcs; ++start) {
    const Cell& cell = lattice.cells[start];
    if (!(reached[start] || lattice.starts_unit(start)) || cell.kind == kSpace || cell.is_kept())
      continue;
    const size_t before = lattice.arcs.size();
    words.from(start), add_spaced_out(lattice, start, before), add_unmarked(lattice, start),
        add_overlong(lattice, start);
    for (size_t i = before; i < lattice.arcs.size(); ++i) reached[lattice.arcs[i].end] = true;
  }
  add_slips(lattice, start);
  add_symbols_for_spaces(lattice);
  return start;
}

}  // namespace imkern::text
