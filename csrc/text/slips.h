// The known words that an unknown one may be a slip for.
#pragma once

#include "text/disguises.h"

namespace imkern::text {

// A slip is a letter added, dropped, changed, or swapped with the next. A long word may have two.
class Slips {
 public:
  // The cells are a whole run of letters and digits, with or without gaps between them.
  // `best` is the cost of their best reading so far.
  Slips(Lattice& lattice, int start, int end, Price extra, int best = kNever)
      : lattice_(lattice), words_(lattice.known.words), start_(start), end_(end), extra_(extra) {
    for (int at = start; at < end; ++at)
      if (lattice.cells[at].in_word() && lattice.cells[at].kind != kMark)
        cells_.push_back(&lattice.cells[at]);
    size_ = cells_.size();
    for (int at = start; at < end; ++at)
      if (lattice.cells[at].kind == kMark) extra_ += price::kNextLookAlike;
    bound_ = std::min(lattice.disguised[end] - lattice.disguised[start], best - kDoubt) -
             extra_.disguised;
  }

  void add() {
    if (size_ < 2 || size_ > kLongest) return;
    if (size_ >= 4 &&
        std::none_of(cells_.begin(), cells_.end(), [](auto* c) { return is_vowel(c->lower); }))
      add_vowels(0, words_.root(), {});
    if (size_ >= 5) unscramble();
    for (allowed_ = 1; allowed_ <= (size_ >= 6 ? 2 : 1); ++allowed_) {
      steps_ = kMostSteps;
      walk(0, words_.root(), {}, allowed_);
      lattice_.steps += kMostSteps - steps_;
    }
    std::sort(found_.begin(), found_.end());
    found_.resize(std::min<size_t>(found_.size(), kMostFound));
    for (const auto& [total, word, honest, disguised] : found_)
      add_word(lattice_, start_, end_, word, Price{honest, disguised} + extra_);
  }

 private:
  static constexpr int kLongest = 28, kMostSteps = 2000, kMostFound = 4;
  static constexpr int kDoubt = 10;  // by which a slip must beat a reading that has none
  static constexpr int kRarestAfterTwo = 140;
  using Node = Vocabulary::Node;

  static bool is_vowel(char32_t c) {
    return c == U'a' || c == U'e' || c == U'i' || c == U'o' || c == U'u';
  }

  bool touch(char32_t a, char32_t b) const {
    return is_ascii_letter(a) && is_ascii_letter(b) &&
           lattice_.known.touching[a - U'a'] >> (b - U'a') & 1;
  }

  void note(int word, Price price) {
    const int total = words_[word].cost + price.disguised;
    if (total >= bound_ || words_[word].text.size() < 2) return;
    if (words_[word].text.size() < 3 && size_ < 3) price += price::kOnlyIfDisguised;
    bound_ = std::min(bound_, total + cost::kMostBonus);
    for (auto& one : found_)
      if (one[1] == word)
        return void(one = std::min(one, {total, word, price.honest, price.disguised}));
    found_.push_back({total, word, price.honest, price.disguised});
  }

  // Exactly `left` more slips must be made.
  void walk(int at, const Node* node, Price price, int left) {
    if (!node || price.disguised + left * price::kLikelySlip.disguised + node->least >= bound_)
      return;
    const int rest = size_ - at;
    const uint32_t fits = (2u << (rest + left)) - (1u << std::max(rest - left, 0));
    if (!(node->rests & fits) || (allowed_ > 1 && node->least > kRarestAfterTwo) || --steps_ < 0)
      return;
    if (!rest && !left) return note(node->word, allowed_ > 1 ? price + price::kSecondSlip : price);
    if (rest) {
      const Cell& cell = *cells_[at];
      walk(at + 1, words_.child(node, cell.lower), price, left);
      for (const char letter : cell.letters)
        if (letter)
          walk(at + 1, words_.child(node, letter),
               price + price::kStandIn + (at ? Price{} : price::kAtAnEnd), left);
    }
    if (left) slip(at, node, at ? price : price + price::kFirstLetter, left - 1);
  }

  void slip(int at, const Node* node, Price price, int left) {
    const char32_t here = at < size_ ? cells_[at]->lower : 0;
    const char32_t next = at + 1 < size_ ? cells_[at + 1]->lower : 0;
    // Digits at a word's ends are numbers, and a foreign letter is no slip.
    const bool may_go =
        here && (cells_[at]->kind == kLetter || (cells_[at]->kind == kDigit && at && next));
    const bool may_change = may_go || (here && size_ >= 5 && cells_[at]->kind == kDigit);
    if (may_go) {
      const bool doubled = here == next || (at && here == cells_[at - 1]->lower);
      walk(at + 1, node, price + (doubled ? price::kLikelySlip : price::kOtherSlip), left);
    }
    if (const Node* first = may_go && next && next != here ? words_.child(node, next) : nullptr)
      walk(at + 2, words_.child(first, here), price + price::kLikelySlip, left);
    words_.for_letters(node, [&](const Node* child) {
      walk(at, child, price + price::kLikelySlip, left);
      if (!may_change || child->label == here) return;
      const bool likely = touch(here, child->label) || (is_vowel(here) && is_vowel(child->label));
      walk(at + 1, child, price + (likely ? price::kLikelySlip : price::kOtherSlip), left);
    });
  }

  void add_vowels(int at, const Node* node, Price price) {
    if (!node || price.disguised + node->least >= bound_) return;
    if (at == size_ && node->word >= 0) note(node->word, price);
    if (at < size_) add_vowels(at + 1, words_.child(node, cells_[at]->lower), price);
    price.honest = kNever, price.disguised += price::kNoVowel.disguised;
    for (const char vowel : {'a', 'e', 'i', 'o', 'u'})
      add_vowels(at, words_.child(node, vowel), price);
  }

  void unscramble() {
    std::u32string letters;
    for (const Cell* cell : cells_) letters += cell->lower;
    if (const int word = words_.unscrambled(letters); word >= 0) note(word, price::kScrambled);
    std::reverse(letters.begin(), letters.end());
    if (const int word = words_.find(letters); word >= 0) note(word, price::kReversed);
  }

  Lattice& lattice_;
  const Vocabulary& words_;
  const int start_, end_;
  Price extra_;
  std::vector<const Cell*> cells_;
  std::vector<std::array<int, 4>> found_;  // the total, the word and its two prices
  int size_, bound_, allowed_ = 1, steps_ = 0;
};

}  // namespace imkern::text
