// A text as the characters that a reader sees, each with the letters that it may stand for.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace imkern::text {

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
};

struct Character {
  Kind kind;
  char32_t lower;
  std::string letters;  // at most two; or the ASCII that a compatible or hidden one encodes
};

struct Cell {
  Kind kind;
  char32_t shown, lower;  // `shown` is 0 for one that is dropped unless a word takes it
  std::array<char, 2> letters;
  int origin;  // in the text
  bool is_upper = false, is_hidden = false, after_invisible = false, is_protected = false;

  bool is_latin() const { return kind <= kMark; }
  bool in_word() const { return kind <= kOtherScript; }
};

using Cells = std::vector<Cell>;

// Asks `describe` about each character once.
class Alphabet {
 public:
  explicit Alphabet(std::function<Character(char32_t)> describe) : describe_(std::move(describe)) {
    for (char32_t c = 0; c < 128; ++c) ascii_.push_back(describe_(c));
  }

  const Character& operator[](char32_t c) {
    if (c < 128) return ascii_[c];
    const auto found = others_.find(c);
    return found != others_.end() ? found->second : others_.emplace(c, describe_(c)).first->second;
  }

  Cells cells(const std::u32string& text) {
    Cells cells;
    cells.reserve(text.size());
    bool invisible = false;
    const auto add = [&](char32_t c, int origin, Kind kind) -> Cell& {
      const Character& one = (*this)[c];
      Cell cell{kind,  c,        one.lower, {}, origin, one.lower != c && kind <= kOtherScript,
                false, invisible};
      if (kind == one.kind) one.letters.copy(cell.letters.data(), cell.letters.size());
      invisible = false;
      return cells.emplace_back(cell);
    };
    const int size = text.size();
    for (int at = 0; at < size; ++at) {
      const Character& one = (*this)[text[at]];
      if (one.kind < kCompatible && one.kind != kMark) {
        add(text[at], at, one.kind);
      } else if (one.kind == kCompatible) {
        for (const char c : one.letters) add(c, at, ascii_[c].kind);
      } else if (one.kind == kHidden) {
        int end = at + 1;
        while (end < size && (*this)[text[end]].kind == kHidden) ++end;
        const bool honest = belongs(text, at, end, cells);
        invisible |= !honest;
        for (int i = at; i < end; ++i) {
          const char c = (*this)[text[i]].letters[0];
          Cell& cell = honest ? add(text[i], i, kMark) : add(c, i, ascii_[c].kind);
          cell.is_hidden = !honest;
          if (!honest && end - at == 1 && cell.kind != kSpace) cell.shown = 0, cell.kind = kMark;
        }
        at = end - 1, invisible = !honest;
      } else if (one.kind != kInvisible && belongs(text, at, at + 1, cells)) {
        add(text[at], at, kMark);
      } else {
        invisible |= one.kind == kInvisible || one.kind == kJoiner;
      }
    }
    return cells;
  }

 private:
  // Whether these marks, joiners or hidden characters are part of honest writing.
  bool belongs(const std::u32string& text, int at, int end, const Cells& before) {
    constexpr char32_t kFlag = 0x1F3F4, kKeycap = 0x20E3, kEndOfTags = 0xE007F;
    constexpr int kMostMarks = 8;
    int marks = 0;
    while (marks < int(before.size()) && marks <= kMostMarks &&
           before.end()[-1 - marks].kind == kMark)
      ++marks;
    const Kind kind = (*this)[text[at]].kind;
    const Kind base = marks < int(before.size()) ? before.end()[-1 - marks].kind : kSpace;
    const char32_t next = end < int(text.size()) ? text[end] : U' ';
    if (kind == kHidden)
      return (at && text[at - 1] == kFlag && end - at <= 6 && next == kEndOfTags) ||
             (end - at == 1 && base == kOtherScript);
    if (base == kOtherScript || base == kPicture) return marks < kMostMarks;
    if (kind == kMark) return base <= kAccented && marks < 2 && (*this)[next].kind != kDecoration;
    if (text[at] == kKeycap || next == kKeycap) return true;
    return kind == kJoiner && base != kLetter && (*this)[next].kind == kOtherScript;
  }

  std::function<Character(char32_t)> describe_;
  std::vector<Character> ascii_;
  std::unordered_map<char32_t, Character> others_;
};

}  // namespace imkern::text
