// Known words under separators, stand-ins for letters and repeats, or joined to others.
#pragma once

#include <bitset>

#include "text/lattice.h"

namespace imkern::text {

// A known word, alone or with a number after it, as in "table1".
inline bool is_known_already(const Lattice& lattice, int start, int end) {
  const int next = lattice.unit_end[start];
  if (!lattice.cells[start].is_latin() || lattice.is_unknown[start] || !lattice.starts_unit(start))
    return false;
  return next == end || (next - start >= 3 && next < end && lattice.cells[next].kind == kDigit &&
                         lattice.unit_end[next] == end);
}

// Adds the arc of a known word that `price` changes, if it could beat the cells as they are.
inline void add_word(Lattice& lattice, int start, int end, int word, Price price,
                     Spared passes = kFree) {
  const int cost = lattice.known.words[word].cost;
  if (lattice.known.format >= 5 && !lattice.in_word(end) && is_known_already(lattice, start, end))
    price += price::kOnlyIfDisguised;
  price.honest += std::max(cost - cost::kCommon, 0) * 3 / 4;
  const bool whole = lattice.starts_unit(start) && lattice.starts_unit(end);
  if (!whole || cost + price.disguised < lattice.disguised[end] - lattice.disguised[start] + 10)
    lattice.add_change(start, end, Arc::kWord, word, cost, price, passes);
}

// Walks the trie along the cells from one start. Its steps are limited, so a text takes linear
// time.
class DisguisedWords {
 public:
  explicit DisguisedWords(Lattice& lattice)
      : lattice_(lattice),
        cells_(lattice.cells),
        words_(lattice.known.words),
        run_end_(lattice.size),
        may_draw_(lattice.size) {
    std::bitset<128> firsts, seconds;
    for (const auto& [drawing, letter] : lattice.known.drawings)
      firsts.set(drawing[0]), seconds.set(drawing[1]);
    for (int at = 0; at + 1 < lattice.size; ++at) {
      const char32_t first = cells_[at].lower, second = cells_[at + 1].lower;
      may_draw_[at] = (first | second) < 128 && firsts[first] && seconds[second];
    }
    for (int at = lattice.size - 1; at >= 0; --at) {
      const bool goes_on = at + 1 < lattice.size && cells_[at + 1].lower == cells_[at].lower;
      run_end_[at] = goes_on ? run_end_[at + 1] : at + 1;
    }
  }

  void from(int start) {
    saved_ = std::min(saved_ + kStepsForACell * (start - start_), kMostSaved);
    const int allowed = lattice_.known.format >= 5 ? std::min(saved_, kMostSteps) : kMostSteps;
    start_ = start, steps_ = allowed;
    step({start, words_.root()});
    lattice_.steps += allowed - steps_;
    saved_ -= allowed - std::max(steps_, 0);
  }

 private:
  static constexpr int kMostSteps = 300, kLongestGap = 8, kSlack = 50, kMostMasks = 3;
  // From format 5 on, the walks also share the steps that each cell adds to a store. Disguised
  // words do not empty it, but a run such as "a.a.a." would take kMostSteps at every start.
  static constexpr int kStepsForACell = 24, kMostSaved = 32768;
  using Node = Vocabulary::Node;

  struct Path {
    int at;
    const Node* node;
    Price price = {};
    int letters = 0, written = 0;  // how many letters it has, and how many of them stand as such
    int digits = 0, stand_ins = 0, look_alikes = 0, repeats = 0, gaps = 0, masks = 0;
    int piece = 0;              // letters since the last gap
    int gap = 0, gap_size = 0;  // where that is
    char32_t last = 0;          // the cell that gave its last letter
    bool ends_in_stand_in = false, has_gap_for_letter = false;
  };

  void take(Path path, const Node* node, int cells) {
    if (!node) return;
    path.last = cells_[path.at].lower, path.at += cells, path.node = node;
    ++path.letters, ++path.piece;
    walk(path);
  }

  void walk(const Path& path) {
    const int allowed = lattice_.disguised[path.at] - lattice_.disguised[start_] + kSlack;
    const bool hopeless =
        lattice_.starts_unit(start_) && path.price.disguised + path.node->least > allowed;
    if (--steps_ < 0 || hopeless) return;
    if (path.node->word >= 0) finish(path);
    step(path);
    cross_gaps(path);
  }

  // Takes the next cell.
  void step(Path path) {
    if (path.at == lattice_.size || cells_[path.at].is_kept()) return;
    const Cell& cell = cells_[path.at];
    path.ends_in_stand_in = false;
    if (cell.kind != kSpace) {
      Path exact = path;
      exact.written += cell.kind == kLetter || cell.is_hidden;
      if (!cell.shown) exact.price += price::kHidden;
      take(exact, words_.child(path.node, cell.lower), 1);
    }
    for (const char letter : cell.letters)
      if (const Node* node = letter ? words_.child(path.node, letter) : nullptr)
        take(standing_in(path, cell.shown < 128), node, 1);
    if (may_draw_[path.at]) take_drawings(path);
    if (path.letters) step_within(path, cell);
  }

  Path standing_in(Path path, bool ascii) const {
    if (ascii) {
      path.price += path.stand_ins++ ? price::kNextStandIn : price::kStandIn;
      if (!path.letters) path.price += price::kAtAnEnd;
      path.ends_in_stand_in = true, path.digits += cells_[path.at].kind == kDigit;
    } else {
      path.price += path.look_alikes++ ? price::kNextLookAlike : price::kLookAlike;
    }
    return path;
  }

  void take_drawings(const Path& path) {
    for (const auto& [drawing, letter] : lattice_.known.drawings) {
      int size = 0;
      while (size < int(drawing.size()) && path.at + size < lattice_.size &&
             cells_[path.at + size].lower == drawing[size])
        ++size;
      if (size == int(drawing.size()))
        take(standing_in(path, true), words_.child(path.node, letter), size);
    }
  }

  // What only the inside of a word can have.
  void step_within(const Path& path, const Cell& cell) {
    Path next = path;
    if (cell.is_hidden && !cells_[path.at - 1].is_hidden) {  // all of the run is noise
      while (next.at < lattice_.size && next.at - path.at < kLongestGap &&
             cells_[next.at].is_hidden)
        ++next.at;
      next.price += price::kHidden;
      if (!cell.shown || (lattice_.in_word(next.at) && !cells_[next.at].is_hidden)) walk(next);
    } else if (cell.kind == kMark) {
      next = standing_in(path, false);
      ++next.at, walk(next);
    } else if (cell.lower == path.last && cell.kind != kSpace) {
      next.at = run_end_[path.at];
      const bool stretched =
          run_end_[std::max(next.at - 3, start_)] == next.at && next.at - start_ >= 3;
      next.price += next.repeats++ ? price::kNextStretched
                    : stretched    ? price::kStretched
                                   : price::kDoubled;
      walk(next);
    }
    const bool masked = is_mask(path.at);
    const bool lone_gap =
        !cell.in_word() && lattice_.in_word(path.at - 1) && lattice_.in_word(path.at + 1);
    if ((masked && path.masks < kMostMasks) ||
        (lone_gap && !path.gaps && !path.has_gap_for_letter && path.written == path.letters)) {
      next = path, next.price += masked ? price::kMasked : price::kGapForLetter;
      if (masked && !lattice_.in_word(path.at + 1) && lattice_.in_word(path.at - 1) &&
          !is_mask(path.at + 1))
        next.price += price::kOnlyIfDisguised;  // as for a footnote
      next.masks += masked, next.has_gap_for_letter = !masked, next.ends_in_stand_in = true;
      words_.for_letters(path.node, [&](const Node* node) {
        if (masked || words_.child(node, cells_[path.at + 1].lower)) take(next, node, 1);
      });
    }
  }

  bool is_mask(int at) const { return at < lattice_.size && cells_[at].shown == U'*'; }

  // Whether 's, n't or the like starts here.
  bool starts_ending(int at) const {
    const auto is_apostrophe = [&](int i) {
      return i + 1 < lattice_.size && cells_[i].lower == U'\'';
    };
    if (cells_[at].lower == U'n' && is_apostrophe(at + 1)) return cells_[at + 2].lower == U't';
    if (!is_apostrophe(at) || lattice_.unit_end[at + 1] - at > 3) return false;
    return words_.find(U'\'' + std::u32string(lattice_.lower(at + 1, lattice_.unit_end[at + 1]))) >=
           0;
  }

  bool is_gap(int at) const {
    return at < lattice_.size && !cells_[at].is_kept() && !cells_[at].in_word();
  }

  bool repeats_gap(const Path& path, int at, int size) const {
    bool same = size == path.gap_size && at + size <= lattice_.size;
    for (int i = 0; same && i < size; ++i)
      same = cells_[at + i].shown == cells_[path.gap + i].shown;
    return same;
  }

  // A symbol may be a letter too, so each start of the gap is tried.
  void cross_gaps(const Path& path) {
    if (path.has_gap_for_letter) return;
    for (int at = path.at; is_gap(at) && at - path.at < kLongestGap;) {
      const bool is_ending = starts_ending(at) && !lattice_.is_unknown[path.at - 1];
      at = lattice_.unit_end[at];
      if (at == lattice_.size || is_ending || starts_ending(at)) return;
      Path next = path;
      const Cell& first = cells_[path.at];
      const bool spaced =
          path.piece == 1 && (!lattice_.in_word(at + 1) || cells_[at + 1].kind == kMark);
      if (path.gaps && repeats_gap(path, path.at, at - path.at) &&
          (spaced || first.kind != kSpace)) {
        next.price += price::kSameGap;
      } else {
        if (path.gaps && (spaced || first.kind != kSpace)) next.price += price::kOtherGap;
        else if (first.kind == kPicture) next.price += price::kSplitByPicture;
        else if (spaced) next.price += price::kSpacing;
        else if (first.shown == U'-' || first.shown == U'_') next.price += price::kSplitByConnector;
        else next.price += price::kSplit;
        for (int i = path.at + 1; i < at; ++i)
          next.price += spaced ? price::kLongerGap : price::kOtherGap;
      }
      next.gap = path.at, next.gap_size = at - path.at, next.at = at, next.piece = 0, ++next.gaps;
      step(next);
    }
  }

  bool is_hump(int at) const { return cells_[at].is_upper && !cells_[at - 1].is_upper; }

  // Whether a word may end within this unit, and at what price.
  bool can_join(int at, Price& price) const {
    if (cells_[at].kind == kMark) return false;
    if (cells_[at].after_invisible || lattice_.unit_end[at] - at > kOverlong ||
        at - unit_start(at) > kOverlong) {
      price += price::kInvisibleJoin;
      return lattice_.is_unknown[at] || !cells_[at].is_latin();
    }
    price += price::kJoin;
    if (is_hump(at)) price += price::kOnlyIfDisguised;
    return lattice_.is_unknown[at] || !cells_[at].is_latin() ||
           price.disguised > price::kJoin.disguised;
  }

  int unit_start(int at) const {
    int start = at;
    while (!lattice_.starts_unit(start) && at - start <= kOverlong) --start;
    return start;
  }

  int case_changes(int end) const {
    int changes = 0;
    for (int at = start_ + 2; at < end; ++at)
      changes += cells_[at].is_upper != cells_[at - 1].is_upper;
    return changes;
  }

  void finish(const Path& path) {
    const int word = path.node->word;
    int end = path.at;
    Price price = path.price;
    const bool changed = price.disguised > 0,
               whole = lattice_.starts_unit(start_) && lattice_.starts_unit(end);
    if (!changed && !lattice_.in_word(start_ - 1)) finish_before_stray(path);
    if (!changed && whole) return finish_unchanged(path);
    const auto at_hump = [&](int at) { return lattice_.starts_unit(at) || is_hump(at); };
    if (!changed && at_hump(start_) && at_hump(end) && lattice_.is_unknown[start_])
      lattice_.arcs.push_back(
          lattice_.word_arc(start_, end, word, words_[word].cost + cost::kCamelCase));
    if (!lattice_.starts_unit(start_) && is_hump(start_)) price += price::kAfterHump;
    if (path.ends_in_stand_in) price += price::kAtAnEnd;
    if (!lattice_.starts_unit(end)) {
      if (!can_join(end, price)) return;
    } else if (changed && lattice_.in_word(end)) {
      price += price::kJoin;
    }
    if (changed && lattice_.starts_unit(start_) && lattice_.in_word(start_ - 1))
      price += price::kJoin;
    if (changed && path.letters < 2 && !path.look_alikes) return;
    if (path.repeats && run_end_[start_] > start_ + 2 && path.letters < 4) return;  // as in "mmm"
    if (path.digits == path.letters) {
      if (path.letters < 4 || path.gaps) return;
      price += price::kOnlyDigits;
    }
    const bool mixed = path.look_alikes && path.written;
    const int fewest = path.has_gap_for_letter ? 4 : changed && !mixed && !path.repeats ? 3 : 2;
    const bool is_article =
        !changed && (cells_[start_].lower == U'a' || cells_[start_].lower == U'i');
    if (path.letters < fewest && !is_article) price += price::kOnlyIfDisguised;
    Spared passes = kFree;
    if (lattice_.known.format >= 5) {
      if (path.gaps && path.digits > path.written + path.look_alikes) return;  // a list of numbers
      if (may_be_honest(path)) {
        const bool is_code = path.digits && (path.letters < 4 || cells_[start_].kind == kDigit);
        price += is_code ? price::kLikeCode : price::kOnlyIfDisguised;
      }
      passes = passed_by(path);
    }
    // A separator after the last letter goes too, unless it may end a sentence.
    if (const int after = end + path.gap_size;
        path.gaps > 1 && repeats_gap(path, end, path.gap_size))
      if (cells_[end].kind == kPicture && (after == lattice_.size || cells_[after].kind == kSpace))
        end = after;
    add_word(lattice_, start_, end, word, price, passes);
  }

  template <class Test>
  int count_cells(const Path& path, Test test) const {
    return std::count_if(cells_.begin() + start_, cells_.begin() + path.at, test);
  }

  static bool is_foreign(const Cell& cell) { return cell.kind == kOtherScript && !cell.is_rare; }

  // A short word of another script, a measure such as "50ft" or "4way", or a code such as "RS55".
  bool may_be_honest(const Path& path) const {
    constexpr int kShort = 3;
    if (path.letters <= kShort && count_cells(path, is_foreign) == path.letters) return true;
    if (!path.digits || path.written > kShort) return false;
    const int capitals = count_cells(path, [](const Cell& cell) { return cell.is_upper; });
    if (path.letters <= kShort && capitals > 1) return true;
    const int second = lattice_.unit_end[start_];
    if (second >= path.at || lattice_.unit_end[second] != path.at) return false;
    if (path.letters <= kShort || !is_everyday(path.node->word)) return true;
    return cells_[start_].kind == kDigit &&
           (path.digits > 1 || is_everyday(words_.find(lattice_.lower(second, path.at))));
  }

  bool is_everyday(int word) const { return word >= 0 && words_[word].cost <= cost::kEveryday; }

  // Guarded text gives way to a whole word that is disguised beyond doubt. A dotted name does so
  // only if all of it is one word with a stray dot.
  Spared passed_by(const Path& path) const {
    constexpr int kShortest = 4;
    if (lattice_.in_word(start_ - 1) || lattice_.in_word(path.at) || path.repeats || path.masks)
      return kFree;
    const int cells = path.at - start_;
    if (cells_[start_].spared == kDotted) {
      const bool is_all = (!start_ || cells_[start_ - 1].spared != kDotted) &&
                          (path.at == lattice_.size || cells_[path.at].spared != kDotted);
      return is_all && cells == path.written + 1 ? kDotted : kFree;
    }
    if (path.has_gap_for_letter) return kFree;
    const int foreign = count_cells(path, is_foreign);
    bool is_sure = path.letters >= kShortest;
    if (path.gaps) {
      const char32_t gap = cells_[start_ + 1].shown;
      const int alike = count_cells(path, [&](const Cell& cell) { return cell.shown == gap; });
      is_sure &= path.gaps == path.letters - 1 && alike == path.gaps && !foreign &&
                 cells == path.letters + path.gaps;
    } else if (path.stand_ins) {
      const int others = count_cells(path, [](const Cell& cell) {
        return !cell.in_word() && cell.shown != U'@' && cell.shown != U'$' && cell.shown != U'!';
      });
      // As in "b4d". With its digit at the end, so short a word is usually a name, such as "No7".
      is_sure |= path.digits && path.written > 1 && !path.ends_in_stand_in;
      is_sure &= path.written && cells == path.letters && !others && cells_[start_].in_word() &&
                 cells_[path.at - 1].shown != U'!';
    } else if (foreign) {
      is_sure = path.letters >= kShortest - 1 && foreign < path.letters;
    } else {
      is_sure &= 2 * path.look_alikes > path.letters;  // one accent is common in other languages
    }
    return is_sure ? kGuarded : kFree;
  }

  // A letter or a digit stands where the space after this word should.
  void finish_before_stray(const Path& path) {
    const int next = path.at + 1;
    if (path.letters < 2 || next + 1 >= lattice_.size || cells_[next].kind != kLetter) return;
    const bool is_digit = cells_[path.at].kind == kDigit && path.letters > 2;
    const bool is_letter = cells_[path.at].kind == kLetter && lattice_.is_unknown[path.at];
    const int end = lattice_.unit_end[next];
    if (!(is_digit || is_letter) || end - next < 2 || end - next > kOverlong) return;
    if (words_.find(lattice_.lower(next, end)) < 0) return;
    add_word(lattice_, start_, next, path.node->word,
             is_digit ? price::kDigitForSpace : price::kLetterForSpace);
  }

  // A word of several units, such as a contraction, is as honest as one of a single unit.
  void finish_unchanged(const Path& path) {
    const int word = path.node->word, cost = words_[word].cost;
    if (lattice_.unit_end[start_] != path.at)
      lattice_.arcs.push_back(lattice_.word_arc(start_, path.at, word, cost));
    else if (path.letters >= 5 && start_ && cells_[start_ - 1].kind == kDigit)
      lattice_.add_change(start_, path.at, Arc::kWord, word, cost, price::kAfterNumber);
    else if (case_changes(path.at) >= 3)
      lattice_.add_change(start_, path.at, Arc::kWord, word, cost - 20, price::kMixedCase);
  }

  Lattice& lattice_;
  const Cells& cells_;
  const Vocabulary& words_;
  std::vector<int> run_end_;  // of the equal cells from each on
  std::vector<bool> may_draw_;
  int start_ = 0, steps_ = 0, saved_ = kMostSaved;
};

}  // namespace imkern::text
