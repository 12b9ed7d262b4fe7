// The ways to read each stretch of a text. This file has those that change nothing.
#pragma once

#include "text/cells.h"
#include "text/vocabulary.h"

namespace imkern::text {

// A tokenizer takes a longer word for one unknown token, so such a word is read in pieces.
constexpr int kOverlong = 100;

struct Arc {
  enum Form : uint8_t {
    kAsWritten,
    kWord,     // the known word, set apart from any word beside it
    kCompact,  // its cells without gaps and marks
    kSpace,
  };

  int start, end;
  Form form;
  int word;  // or -1
  std::array<int, kModes> costs;
};

// All that a decoder knows.
struct Knowledge {
  int format;  // of spelling, whose rules apply
  Vocabulary words;
  std::vector<std::pair<std::u32string, char>> drawings;  // letters that several symbols draw
  std::array<uint32_t, 26> touching;                      // for each key, a bit for each beside it
};

// A unit is a run of Latin letters, of digits or of another script, or any other single cell.
// Paths start at `first`, and the cells before it are context.
struct Lattice {
  const Knowledge& known;
  const Cells& cells;
  const int size, first;
  const int caution;  // how much less an unknown word costs in an honest text
  std::vector<Arc> arcs;
  size_t units;                        // the first arcs are those of the units, in order
  int64_t steps = 0;                   // that finding the others took
  std::vector<int> unit_end;           // for each cell
  std::vector<int> honest, disguised;  // the cost of the units that start before each cell
  std::vector<bool> is_unknown;        // for each cell: its unit is a Latin word that is not known

  Lattice(const Knowledge& known, const Cells& cells, int caution, int first)
      : known(known),
        cells(cells),
        size(cells.size()),
        first(first),
        caution(caution),
        unit_end(size),
        honest(size + 1),
        disguised(size + 1),
        is_unknown(size),
        guarded_(size + 1),
        dotted_(size + 1) {
    arcs.reserve(size);
    for (int start = 0, end; start < size; start = end) {
      const Kind kind = unit_kind(start);
      end = start + 1;
      while (end < size &&
             (cells[end].kind == kMark || (kind <= kOtherScript && unit_kind(end) == kind)))
        ++end;
      const Arc arc = as_written(start, end);
      if (end > first) arcs.push_back(start < first ? as_written(first, end) : arc);
      for (int i = start; i < end; ++i) {
        disguised[i + 1] = disguised[start] + arc.costs[kDisguised];
        unit_end[i] = end, honest[i + 1] = honest[start] + arc.costs[kHonest];
        is_unknown[i] = kind == kLetter && arc.word < 0;
        guarded_[i + 1] = guarded_[i] + (cells[i].spared == kGuarded);
        dotted_[i + 1] = dotted_[i] + (cells[i].spared == kDotted);
      }
    }
    units = arcs.size();
  }

  bool in_word(int at) const { return at >= 0 && at < size && cells[at].in_word(); }
  bool starts_unit(int at) const { return at == 0 || at == size || unit_end[at - 1] == at; }

  // An accented letter is as it is, or with `plain` its first reading.
  Text lower(int start, int end, bool plain = false) const {
    scratch_.clear();
    for (int i = start; i < end; ++i) {
      const Cell& cell = cells[i];
      if (cell.shown && !(plain && (cell.kind == kMark || !cell.in_word())))
        scratch_ +=
            plain && cell.kind == kAccented && cell.letters[0] ? cell.letters[0] : cell.lower;
    }
    return scratch_;
  }

  // In an honest text.
  int unknown_cost(int start, int end) const {
    const Text letters = lower(start, end, true);
    const int spelt = cost::kUnknown + known.words.spelling_cost(letters);
    int cost = std::min(spelt - caution, known.words.derived_cost(letters)), capitals = 0;
    for (int i = start; i < end; ++i) {
      capitals += cells[i].is_upper;
      cost += cost::kAccent * (cells[i].kind == kAccented || cells[i].kind == kMark);
    }
    const bool has_no_vowel = letters.size() <= 3 && letters.find_first_of(U"aeiou") == Text::npos;
    if (has_no_vowel || (capitals == end - start && capitals <= 5))
      return cost + cost::kAbbreviation;
    const bool starts_sentence = start < 2 || cells[start - 2].shown == U'.';
    return cost +
           cost::kName * (cells[start].is_upper && capitals < end - start && !starts_sentence);
  }

  // A word's arc, as it is written.
  Arc word_arc(int start, int end, int word, int cost) const {
    const int foreign = cost::kForeignWord + cost::kForeignLetter * (end - start);
    const int disguised = cost + cost::kCleanIfDisguised + (word < 0 ? caution : 0);
    return {start, end, Arc::kAsWritten, word, {cost, disguised, foreign}};
  }

  // `passes` is the one kind of spared cell that the change may have.
  bool may_change(int start, int end, Spared passes = kFree) const {
    return start >= first && (passes == kGuarded || guarded_[start] == guarded_[end]) &&
           (passes == kDotted || dotted_[start] == dotted_[end]);
  }

  void add_change(int start, int end, Arc::Form form, int word, int cost, Price price,
                  Spared passes = kFree) {
    if (!may_change(start, end, passes)) return;
    const int honest = cost + price.honest;
    arcs.push_back({start,
                    end,
                    form,
                    word,
                    {honest, cost + price.disguised, honest + cost::kChangeIfForeign}});
  }

 private:
  Kind unit_kind(int at) const { return cells[at].is_latin() ? kLetter : cells[at].kind; }

  Arc as_written(int start, int end) const {
    const Kind kind = unit_kind(start), before = start ? unit_kind(start - 1) : kSpace;
    const auto fixed = [&](int cost) {
      return Arc{start, end, Arc::kAsWritten, -1, {cost, cost, cost}};
    };
    if (kind == kSpace) return fixed(start && before == kSpace ? cost::kMoreSpace : 0);
    if (kind == kSymbol) return fixed(cost::kSymbol);
    if (kind == kPicture) return fixed(cost::kPicture);
    int glue = 0;
    if (before <= kOtherScript)
      glue = kind == kDigit || before == kDigit ? cost::kBesideDigits : cost::kBetweenScripts;
    if (kind == kDigit) return fixed(glue + cost::kNumber + cost::kDigit * (end - start));
    if (kind == kOtherScript)
      return word_arc(start, end, -1,
                      glue + cost::kOtherScript + cost::kOtherLetter * (end - start));
    if (end - start > kOverlong) return fixed(2 * cost::kOtherLetter * (end - start));
    const int word = known.words.find(lower(start, end));
    if (word >= 0 && before == kDigit && end - start >= 5) glue = cost::kWordAfterDigits;
    return word_arc(start, end, word,
                    glue + (word < 0 ? unknown_cost(start, end) : known.words[word].cost));
  }

  std::vector<int> guarded_, dotted_;  // how many such cells come before each
  mutable std::u32string scratch_;
};

}  // namespace imkern::text
