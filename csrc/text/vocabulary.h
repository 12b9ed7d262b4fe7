// The known words with their costs, as a trie, and what an unknown word costs.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <unordered_map>
#include <vector>

#include "text/cells.h"
#include "text/prices.h"

namespace imkern::text {

inline bool is_ascii_letter(char32_t c) { return c - U'a' < 26; }

// The build is for any processor, where the compiler's own would be a call.
inline uint32_t count_bits(uint32_t x) {
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  return ((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24;
}

struct Word {
  std::u32string text;
  int cost;
};

class Vocabulary {
 public:
  struct Node {
    char32_t label;
    uint32_t first = 0;  // its children, which start with those for a to z
    uint32_t count : 24, letter_count : 8;
    uint32_t letters = 0;           // a bit for each of those
    uint32_t rests = 0;             // bit n: a word ends n levels below
    int word = -1, least = kNever;  // the cost of the cheapest word below
  };

  explicit Vocabulary(std::vector<Word> words)
      : words_(std::move(words)), pairs_of_(words_.size() + 1) {
    const auto before = [](char32_t a, char32_t b) {
      return uint32_t(a - U'a') < uint32_t(b - U'a');
    };
    std::sort(words_.begin(), words_.end(), [&](const Word& a, const Word& b) {
      return std::lexicographical_compare(a.text.begin(), a.text.end(), b.text.begin(),
                                          b.text.end(), before);
    });
    nodes_.push_back({0});
    grow(0, 0, words_.size(), 0);
    count_letters();
    for (int word = 0; word < int(words_.size()); ++word) {
      if (words_[word].text.size() < 5 || words_[word].cost > kRarestScrambled) continue;
      int& best = scrambled_.emplace(letters_key(words_[word].text), word).first->second;
      if (words_[word].cost < words_[best].cost) best = word;
    }
  }

  const Word& operator[](int word) const { return words_[word]; }
  const Node* root() const { return nodes_.data(); }

  const Node* child(const Node* node, char32_t c) const {
    const Node* const first = &nodes_[node->first];
    if (is_ascii_letter(c)) {
      const uint32_t bit = 1u << (c - U'a');
      return node->letters & bit ? first + count_bits(node->letters & (bit - 1)) : nullptr;
    }
    for (uint32_t i = node->letter_count; i < node->count; ++i)
      if (first[i].label == c) return first + i;
    return nullptr;
  }

  template <class Visit>
  void for_letters(const Node* node, Visit visit) const {
    for (uint32_t i = 0; i < node->letter_count; ++i) visit(&nodes_[node->first + i]);
  }

  int find(Text text) const {
    const Node* node = root();
    for (size_t i = 0; node && i < text.size(); ++i) node = child(node, text[i]);
    return node ? node->word : -1;
  }

  // The commonest word with these letters, the same first one and the same last one.
  int unscrambled(Text text) const {
    const auto found = scrambled_.find(letters_key(text));
    return found == scrambled_.end() ? -1 : found->second;
  }

  // By the chance of each letter after the two before it. Any other character ends a word.
  int spelling_cost(Text text) const {
    int cost = 0;
    each_triple(text, [&](int triple) { cost += triples_[triple]; });
    return cost;
  }

  // As a known word with an affix, as in "tiresomely" and "unwatchable". No list has all of these.
  int derived_cost(Text text) const {
    static constexpr Text kPrefixes[] = {U"un", U"non", U"over", U"under", U"anti", U"re"};
    static constexpr Text kEndings[] = {U"s",    U"es",   U"ed", U"ing",  U"in",
                                        U"er",   U"ers",  U"ly", U"ness", U"ish",
                                        U"less", U"able", U"y",  U"ism",  U"est"};
    int least = kNever;
    const auto consider = [&](Text stem) {
      if (const int word = stem.size() < 4 ? -1 : find(stem); word >= 0)
        least = std::min(least, words_[word].cost + cost::kAffix);
    };
    for (const Text prefix : kPrefixes)
      if (text.substr(0, prefix.size()) == prefix) consider(text.substr(prefix.size()));
    for (const Text ending : kEndings)
      if (const size_t stem = text.size() - ending.size();
          stem < text.size() && text.substr(stem) == ending)
        consider(text.substr(0, stem));
    if (text.size() > 3 && text.substr(text.size() - 3) == U"bly")
      consider(std::u32string(text.substr(0, text.size() - 1)) + U'e');
    return least;
  }

  // Each is a first word, a second word and a bonus.
  void set_pairs(std::vector<std::array<int, 3>> pairs) {
    std::sort(pairs.begin(), pairs.end());
    for (const auto& [first, second, bonus] : pairs)
      ++pairs_of_[first + 1], seconds_.push_back(second), bonuses_.push_back(bonus);
    std::partial_sum(pairs_of_.begin(), pairs_of_.end(), pairs_of_.begin());
  }

  // How much less `second` costs after `first` than alone.
  int bonus(int first, int second) const {
    if (first < 0 || second < 0) return 0;
    const auto end = seconds_.begin() + pairs_of_[first + 1];
    const auto found = std::lower_bound(seconds_.begin() + pairs_of_[first], end, second);
    return found != end && *found == second ? bonuses_[found - seconds_.begin()] : 0;
  }

 private:
  static constexpr int kSigns = 27, kRarestScrambled = 150;

  void grow(uint32_t at, size_t begin, size_t end, size_t depth) {
    Node node = nodes_[at];
    for (; begin < end && words_[begin].text.size() == depth; ++begin)
      node.word = begin, node.least = words_[begin].cost, node.rests = 1;
    node.first = nodes_.size();
    std::vector<size_t> starts;
    for (size_t i = begin; i < end; ++i) {
      const char32_t c = words_[i].text[depth];
      if (i > begin && c == nodes_.back().label) continue;
      nodes_.push_back({c}), starts.push_back(i), ++node.count;
      if (is_ascii_letter(c)) node.letters |= 1u << (c - U'a'), ++node.letter_count;
    }
    starts.push_back(end);
    for (uint32_t i = 0; i < node.count; ++i) {
      grow(node.first + i, starts[i], starts[i + 1], depth + 1);
      node.least = std::min(node.least, nodes_[node.first + i].least);
      node.rests |= nodes_[node.first + i].rests << 1;
    }
    if (!node.count) node.first = 0;
    nodes_[at] = node;
  }

  template <class Visit>
  static void each_triple(Text text, Visit visit) {
    int triple = 0;
    for (size_t i = 0; i <= text.size(); ++i) {
      const int sign = i < text.size() && is_ascii_letter(text[i]) ? text[i] - U'a' + 1 : 0;
      visit(triple = triple % (kSigns * kSigns) * kSigns + sign);
    }
  }

  // Each pair of letters gets a few counts more, shared out as after its second letter alone.
  void count_letters() {
    constexpr int kPairs = kSigns * kSigns, kSpare = 20, kDearest = 60;
    std::vector<double> triples(kPairs * kSigns), contexts(kPairs), pairs(kPairs, 1),
        singles(kSigns, kSigns);
    for (const Word& word : words_)
      each_triple(word.text, [&](int t) {
        ++triples[t], ++contexts[t / kSigns], ++pairs[t % kPairs], ++singles[t % kPairs / kSigns];
      });
    for (int t = 0; t < kPairs * kSigns; ++t) {
      const double shorter = pairs[t % kPairs] / singles[t % kPairs / kSigns];
      const double chance = (triples[t] + kSpare * shorter) / (contexts[t / kSigns] + kSpare);
      triples_.push_back(std::min<int>(std::lround(-10 * std::log(chance)), kDearest));
    }
  }

  static std::u32string letters_key(Text text) {
    std::u32string key(text);
    std::sort(key.begin() + 1, key.end() - 1);
    return key;
  }

  std::vector<Word> words_;
  std::vector<int> pairs_of_, seconds_;  // where each word's pairs start, and their second words
  std::vector<Node> nodes_;
  std::vector<uint8_t> triples_, bonuses_;
  std::unordered_map<std::u32string, int> scrambled_;
};

}  // namespace imkern::text
