// The mapping from glyphs to letters under which some words are likeliest to be English.
//
// A mapping's gain is what the words cost as those of an unknown language, less what they cost as
// English, less the cost of choosing the mapping. That is a log of odds, so honest words of another
// language seldom gain much by chance, however many mappings are tried.
#pragma once

#include <set>

#include "text/cells.h"
#include "text/vocabulary.h"

namespace imkern::text {

// A beam search. It walks the trie along one word after another, and a glyph gets its letter where
// it is first met. A word may also be skipped, as a name must be.
class Cipher {
 public:
  static constexpr size_t kMostGlyphs = 48, kMostWords = 64, kLongest = 20, kStem = 5;

  struct Solution {
    int gain = 0;
    std::vector<std::pair<char32_t, char>> letters;

    char letter_of(char32_t glyph) const {
      for (const auto& [own, letter] : letters)
        if (own == glyph) return letter;
      return 0;
    }
  };

  explicit Cipher(const Vocabulary& known) : known_(known) {}

  // `cells` are ASCII letters and glyphs. `oddity` is its further cost as an honest word.
  // A word is left out of the search if it is past the limits, or repeats another's stem. Another
  // language may share a stem with English, and its forms are then no further evidence.
  void add(const std::vector<const Cell*>& cells, int oddity) {
    if (text_.size() < kMostWords && cells.size() <= kLongest) text_.push_back(cells);
    if (cells.size() < 2 || cells.size() > kLongest || words_.size() == kMostWords) return;
    const size_t before = glyphs_.size();
    Coded word{{}, cost::kWordEnd + oddity};
    for (const Cell* cell : cells)
      word.signs.push_back(cell->kind == kLetter ? -int(cell->lower) : number_of(*cell));
    const auto is_same = [&](const Coded& other) { return other.stem() == word.stem(); };
    if (glyphs_.size() > kMostGlyphs || std::any_of(words_.begin(), words_.end(), is_same))
      return glyphs_.resize(before);
    for (const int sign : word.signs)
      if (sign >= 0) ++glyphs_[sign].left, ++uses_;
    words_.push_back(std::move(word));
  }

  size_t glyphs() const { return glyphs_.size(); }

  // Once. At most `width` mappings are followed.
  Solution solve(size_t width) {
    constexpr int kHopeless = -60;
    price_as_foreign();
    std::vector<Mapping> beam(1);
    for (size_t done = 0; done < words_.size(); ++done) {
      std::swap(words_[done], words_[most_constrained(done)]);
      take(words_[done], beam, width);
      if (std::max_element(beam.begin(), beam.end())->rank < kHopeless) return {};
    }
    prune(beam, kFinalists);
    std::sort(beam.rbegin(), beam.rend());
    Solution best;
    for (const Mapping& mapping : beam) {
      Solution solution{mapping.gain, {}};
      for (size_t glyph = 0; glyph < glyphs_.size(); ++glyph)
        if (mapping.letters[glyph])
          solution.letters.push_back({glyphs_[glyph].cell->shown, mapping.letters[glyph]});
      solution.gain += gain_of_pairs(solution);
      if (solution.gain > best.gain) best = std::move(solution);
    }
    return best;
  }

  int64_t steps = 0;

 private:
  using Node = Vocabulary::Node;

  struct Glyph {
    const Cell* cell;
    int left = 0;  // its uses in the words that are still to be taken
    int cost = 0;  // of each use, in an unknown language
    bool is_met = false;
  };

  struct Coded {
    std::vector<int> signs;  // a glyph's number, or minus an ASCII letter
    int cost;                // in an unknown language

    std::vector<int> stem() const {
      return {signs.begin(), signs.begin() + std::min(signs.size(), kStem)};
    }
  };

  struct Mapping {
    std::array<char, kMostGlyphs> letters{};
    uint32_t used = 0, guessed = 0;  // bits for its letters, and for those that no shape suggests
    int gain = 0;
    int hope = 0;  // what its glyphs may gain in the words to come, by their letters' frequencies
    int rank = 0;
    const Node* node = nullptr;

    bool operator<(const Mapping& other) const {
      return rank != other.rank ? rank < other.rank : letters < other.letters;
    }
  };

  int number_of(const Cell& cell) {
    for (size_t glyph = 0; glyph < glyphs_.size(); ++glyph)
      if (glyphs_[glyph].cell->shown == cell.shown) return glyph;
    glyphs_.push_back({&cell});
    return glyphs_.size() - 1;
  }

  // A glyph costs by its share of these words. ASCII beside it may be an honest English word.
  void price_as_foreign() {
    for (Glyph& glyph : glyphs_) {
      const double chance = (glyph.left + 0.5) / (uses_ + 13);
      glyph.cost = std::min<int>(std::lround(-10 * std::log(chance)), cost::kDearestGlyph);
    }
    for (Coded& word : words_) {
      std::u32string ascii;
      for (size_t i = 0; i <= word.signs.size(); ++i) {
        if (i < word.signs.size() && word.signs[i] < 0) {
          ascii += -word.signs[i];
          continue;
        }
        const int found = known_.find(ascii), spelt = cost::kForeignLetter * ascii.size();
        word.cost += found < 0 ? spelt : std::min(spelt, known_[found].cost - cost::kWordEnd);
        word.cost += i < word.signs.size() ? glyphs_[word.signs[i]].cost : 0;
        ascii.clear();
      }
    }
  }

  // Of the words from `first` on, the one with the fewest new glyphs, and the commonest.
  size_t most_constrained(size_t first) const {
    std::pair<int, size_t> best{-kNever, first};
    for (size_t number = first; number < words_.size(); ++number) {
      int score = 0;
      uint64_t seen = 0;
      for (const int sign : words_[number].signs) {
        const bool is_new = sign >= 0 && !glyphs_[sign].is_met && !(seen >> sign & 1);
        score += is_new ? std::min(glyphs_[sign].left, 7) - 5 : 4;
        if (is_new) seen |= uint64_t(1) << sign;
      }
      if (score > best.first) best = {score, number};
    }
    return best.second;
  }

  // The search takes the words in any order, so what each gains by the one before it is added last.
  int gain_of_pairs(const Solution& solution) const {
    std::set<std::pair<int, int>> pairs;  // a repeated one is no further evidence
    int before = -1, gain = 0;
    for (const auto& cells : text_) {
      std::u32string read;
      for (const Cell* cell : cells)
        read += cell->kind == kLetter ? cell->lower : solution.letter_of(cell->shown);
      const int word = known_.find(read);
      if (pairs.emplace(before, word).second) gain += known_.bonus(before, word);
      before = word;
    }
    return gain;
  }

  // One sentence says little about a letter's frequency, so that counts only in part.
  static int hope_of(const Glyph& glyph, char letter) {
    return (glyph.cost - cost::kEnglishLetters[letter - 'a']) * 3 / 5 + cost::kSavedInWords;
  }

  static bool looks_like(const Cell& cell, char letter) {
    return letter == cell.letters[0] || letter == cell.letters[1];
  }

  // Two glyphs share a letter freely only if both look like it.
  static int choice_cost(const Cell& cell, char letter, const Mapping& mapping) {
    const bool has_shape = looks_like(cell, letter);
    if ((has_shape ? mapping.guessed : mapping.used) >> (letter - 'a') & 1)
      return cost::kSharedLetter;
    if (has_shape) return cell.is_rare ? cost::kRareShape : cost::kShape;
    return cost::kFreeLetter[count_bits(mapping.used) / 4];
  }

  void take(const Coded& word, std::vector<Mapping>& beam, size_t width) {
    for (const int sign : word.signs)
      if (sign >= 0) --glyphs_[sign].left, glyphs_[sign].is_met = true;
    for (Mapping& mapping : beam) {
      mapping.node = known_.root();
      for (const int sign : word.signs)
        if (sign >= 0 && mapping.letters[sign])
          mapping.hope -= hope_of(glyphs_[sign], mapping.letters[sign]);
    }
    std::vector<Mapping> within = beam;
    for (size_t i = 0; i < word.signs.size(); ++i)
      within = after(within, word.signs[i], word.signs.size() - 1 - i), prune(within, width);
    for (Mapping& mapping : beam) mapping.gain -= cost::kSkippedWord;
    for (Mapping& mapping : within) mapping.gain += word.cost - known_[mapping.node->word].cost;
    beam.insert(beam.end(), within.begin(), within.end());
    for (Mapping& mapping : beam) mapping.rank = mapping.gain + mapping.hope;
    // A mapping that reads the word with no new glyph is there again as one that skips it.
    const auto by_letters = [](const Mapping& a, const Mapping& b) {
      return a.letters != b.letters ? a.letters < b.letters : a.gain > b.gain;
    };
    const auto same = [](const Mapping& a, const Mapping& b) { return a.letters == b.letters; };
    std::sort(beam.begin(), beam.end(), by_letters);
    beam.erase(std::unique(beam.begin(), beam.end(), same), beam.end());
    prune(beam, width);
  }

  // One sign further in a word, of which `rest` signs then remain.
  std::vector<Mapping> after(const std::vector<Mapping>& beam, int sign, int rest) {
    std::vector<Mapping> next;
    int best = -kNever;
    for (const Mapping& mapping : beam) {
      const auto go = [&](const Node* node, bool chooses) {
        ++steps;
        if (!node || !(node->rests >> rest & 1)) return;
        int gain = mapping.gain, hope = mapping.hope;
        if (chooses) {
          gain -= choice_cost(*glyphs_[sign].cell, node->label, mapping);
          hope += glyphs_[sign].left * hope_of(glyphs_[sign], node->label);
        }
        const int rank = gain + hope - node->least;
        if (rank < (best = std::max(best, rank)) - kSpread) return;
        Mapping& made = next.emplace_back(mapping);
        made.gain = gain, made.hope = hope, made.rank = rank, made.node = node;
        if (!chooses) return;
        const uint32_t bit = 1u << (node->label - U'a');
        made.letters[sign] = node->label, made.used |= bit;
        if (!looks_like(*glyphs_[sign].cell, node->label)) made.guessed |= bit;
      };
      if (const char letter = sign < 0 ? -sign : mapping.letters[sign])
        go(known_.child(mapping.node, letter), false);
      else known_.for_letters(mapping.node, [&](const Node* child) { go(child, true); });
    }
    return next;
  }

  static void prune(std::vector<Mapping>& beam, size_t width) {
    if (beam.empty()) return;
    const int least = std::max_element(beam.begin(), beam.end())->rank - kSpread;
    const auto is_behind = [&](const Mapping& mapping) { return mapping.rank < least; };
    beam.erase(std::remove_if(beam.begin(), beam.end(), is_behind), beam.end());
    if (beam.size() <= width) return;
    std::nth_element(beam.begin(), beam.end() - width, beam.end());
    beam.erase(beam.begin(), beam.end() - width);
  }

  static constexpr size_t kFinalists = 16;
  static constexpr int kSpread = 160;  // a mapping that ranks so far below the best is dropped

  const Vocabulary& known_;
  std::vector<Glyph> glyphs_;
  std::vector<Coded> words_;
  std::vector<std::vector<const Cell*>> text_;  // its first words, in their order
  int uses_ = 0;
};

}  // namespace imkern::text
