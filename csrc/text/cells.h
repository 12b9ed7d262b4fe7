// A text as the characters that a reader sees, each with the letters that it may stand for.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace imkern::text {

using Text = std::u32string_view;

// As `Kind` in imkern/runtime/text/characters.py. Those from kCompatible on never become cells.
enum Kind : uint8_t {
  kLetter,
  kAccented,
  kMark,
  kDigit,
  kOtherScript,
  kSpace,
  kSymbol,
  kPicture,
  kCompatible,
  kInvisible,
  kJoiner,
  kHidden,
  kDecoration,
  kUndescribed,
};

// As `Script` there, where each further script has a higher number.
enum Script : uint8_t { kNoScript, kLatin, kSymbols, kEastAsian };

// As `Spared` in imkern/runtime/text/spared.py.
enum Spared : uint8_t { kFree, kGuarded, kDotted, kKept };

struct Character {
  Kind kind = kUndescribed;
  uint8_t script = kNoScript;
  bool is_rare = false;           // honest words seldom have it
  std::array<char, 5> letters{};  // two at most; or the ASCII of a compatible or hidden one
  char32_t lower = 0;
};

struct Cell {
  Kind kind;
  char32_t shown, lower;  // `shown` is 0 for one that is dropped unless a word takes it
  std::array<char, 2> letters;
  int origin;  // in the text
  Spared spared = kFree;
  uint8_t script = kNoScript;
  bool is_rare = false, is_upper = false, is_hidden = false, after_invisible = false;

  bool is_latin() const { return kind <= kMark; }
  bool in_word() const { return kind <= kOtherScript; }
  bool is_kept() const { return spared == kKept; }
};

using Cells = std::vector<Cell>;

// Asks `describe` about each character once. An entry never moves or changes, so any thread may
// read those of a text that it has learnt, while one thread at a time learns another.
class Characters {
 public:
  explicit Characters(std::function<Character(char32_t)> describe)
      : describe_(std::move(describe)), pages_(kCodes / kPage) {
    for (char32_t c = 0; c < 128; ++c) learn(c);
  }

  void learn(char32_t c) {
    std::unique_ptr<Character[]>& page = pages_[c / kPage];
    if (!page) page = std::make_unique<Character[]>(kPage);
    Character& entry = page[c % kPage];
    if (entry.kind != kUndescribed) return;
    const Character described = describe_(c);  // during which another thread may learn it
    if (entry.kind == kUndescribed) entry = described;
  }

  const Character& operator[](char32_t c) const { return pages_[c / kPage][c % kPage]; }

 private:
  static constexpr size_t kCodes = 0x110000, kPage = 256;

  std::function<Character(char32_t)> describe_;
  std::vector<std::unique_ptr<Character[]>> pages_;
};

// A text, and a `Spared` for each of its characters or for none.
struct Given {
  Text text;
  std::string_view spared;
};

// Makes a text's cells, some at a time.
class CellReader {
 public:
  // With `keeps_all`, a kept character is never dropped, nor replaced by its ASCII.
  CellReader(const Characters& characters, Given given, bool keeps_all)
      : characters_(characters),
        text_(given.text),
        spared_(given.spared),
        size_(given.text.size()),
        keeps_all_(keeps_all) {}

  bool is_done() const { return at_ == size_; }

  // `cells` ends with the last ones that it made.
  void fill(Cells& cells, size_t count) {
    for (; !is_done() && cells.size() < count; ++at_) {
      const Character& one = characters_[text_[at_]];
      if (one.kind < kCompatible && one.kind != kMark) {
        add(cells, text_[at_], one.kind);
      } else if (one.kind == kHidden) {
        add_hidden(cells, one.letters[0]);
      } else if (keeps_all_ && spared() == kKept) {
        add(cells, text_[at_], one.kind == kCompatible ? kPicture : kMark);
      } else if (one.kind == kCompatible) {
        for (const char c : one.letters)
          if (c) add(cells, c, characters_[c].kind);
      } else if (one.kind != kInvisible && belongs(at_ + 1, cells)) {
        add(cells, text_[at_], kMark);
      } else {
        invisible_ |= one.kind == kInvisible || one.kind == kJoiner;
      }
    }
  }

 private:
  Spared spared() const { return spared_.empty() ? kFree : Spared(spared_[at_]); }

  Cell& add(Cells& cells, char32_t c, Kind kind) {
    const Character& one = characters_[c];
    Cell cell{kind, c, one.lower, {}, at_, spared(), one.script, one.is_rare};
    cell.is_upper = one.lower != c && kind <= kOtherScript;
    cell.after_invisible = invisible_, invisible_ = false;
    if (kind == one.kind) cell.letters = {one.letters[0], one.letters[1]};
    return cells.emplace_back(cell);
  }

  void add_hidden(Cells& cells, char ascii) {
    const bool is_first = at_ >= hidden_end_;
    if (is_first) {
      hidden_end_ = at_ + 1;
      while (hidden_end_ < size_ && characters_[text_[hidden_end_]].kind == kHidden) ++hidden_end_;
      hidden_is_honest_ = belongs(hidden_end_, cells);
      invisible_ |= !hidden_is_honest_;
    }
    if (hidden_is_honest_) return void(add(cells, text_[at_], kMark));
    Cell& cell = add(cells, ascii, characters_[ascii].kind);
    const bool is_last = at_ + 1 == hidden_end_;
    cell.is_hidden = true, invisible_ = is_last;
    if (is_first && is_last && cell.kind != kSpace) cell.shown = 0, cell.kind = kMark;
  }

  // Whether the marks, joiners or hidden characters from here to `end` are part of honest writing.
  bool belongs(int end, const Cells& before) const {
    constexpr char32_t kFlag = 0x1F3F4, kKeycap = 0x20E3, kEndOfTags = 0xE007F;
    constexpr int kMostMarks = 8;
    int marks = 0;
    while (marks < int(before.size()) && marks <= kMostMarks &&
           before.end()[-1 - marks].kind == kMark)
      ++marks;
    const Kind kind = characters_[text_[at_]].kind;
    const Kind base = marks < int(before.size()) ? before.end()[-1 - marks].kind : kSpace;
    const char32_t next = end < size_ ? text_[end] : U' ';
    if (kind == kHidden)
      return (at_ && text_[at_ - 1] == kFlag && end - at_ <= 6 && next == kEndOfTags) ||
             (end - at_ == 1 && base == kOtherScript);
    if (base == kOtherScript || base == kPicture) return marks < kMostMarks;
    if (kind == kMark)
      return base <= kAccented && marks < 2 && characters_[next].kind != kDecoration;
    if (text_[at_] == kKeycap || next == kKeycap) return true;
    return kind == kJoiner && base != kLetter && characters_[next].kind == kOtherScript;
  }

  const Characters& characters_;
  const Text text_;
  const std::string_view spared_;
  const int size_;
  const bool keeps_all_;
  int at_ = 0, hidden_end_ = 0;
  bool invisible_ = false, hidden_is_honest_ = false;
};

}  // namespace imkern::text
