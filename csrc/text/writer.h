// From the arcs of a path to the clean text.
#pragma once

#include "text/lattice.h"

namespace imkern::text {

struct Reading {
  std::u32string text;
  std::vector<int32_t> starts, ends;  // for each character, its span in the given text
  int64_t cost = 0;
  int64_t work = 0;  // steps of all the searches, and arcs
};

class Writer {
 public:
  Writer(const Vocabulary& words, bool with_spans) : words_(words), with_spans_(with_spans) {}

  // Each arc follows the last, which may have been of an earlier window's cells.
  void write(const Arc& arc, const Cells& cells) {
    const bool is_changed = arc.form != Arc::kAsWritten;
    const bool is_word = is_changed ? arc.form != Arc::kSpace : cells[arc.start].in_word();
    const bool is_clitic = arc.word >= 0 && words_[arc.word].text[0] == U'\'';
    const int start = cells[arc.start].origin;
    if ((after_change_ || is_changed) && after_word_ && is_word && !is_clitic)
      add(U' ', start, start);
    if (arc.form == Arc::kSpace) add(U' ', start, cells[arc.end - 1].origin + 1);
    else if (arc.form == Arc::kWord) add_word(arc, cells);
    else add_cells(arc, cells);
    after_change_ = is_changed, after_word_ = is_word;
  }

  Reading reading;

 private:
  void add(char32_t c, int start, int end) {
    reading.text += c;
    if (with_spans_) reading.starts.push_back(start), reading.ends.push_back(end);
  }

  void add_cells(const Arc& arc, const Cells& cells) {
    for (int at = arc.start; at < arc.end; ++at)
      if (const Cell& cell = cells[at];
          cell.shown && (arc.form == Arc::kAsWritten || (cell.in_word() && cell.kind != kMark)))
        add(cell.shown, cell.origin, cell.origin + 1);
  }

  // In the case of its cells. Its letters share out their span evenly.
  void add_word(const Arc& arc, const Cells& cells) {
    int upper = 0, lower = 0;
    for (int at = arc.start; at < arc.end; ++at)
      if (cells[at].kind <= kAccented && !cells[at].is_hidden)
        ++(cells[at].is_upper ? upper : lower);
    const Text word = words_[arc.word].text;
    const int64_t size = word.size(), first = cells[arc.start].origin;
    const int64_t span = cells[arc.end - 1].origin + 1 - first;
    for (int i = 0; i < size; ++i) {
      const bool capital = (upper > 1 && !lower) || (i == 0 && cells[arc.start].is_upper);
      const int start = first + span * i / size, end = first + span * (i + 1) / size;
      add(capital && is_ascii_letter(word[i]) ? word[i] - 32 : word[i], start,
          std::max(end, start + 1));
    }
  }

  const Vocabulary& words_;
  const bool with_spans_;
  bool after_change_ = false, after_word_ = false;
};

}  // namespace imkern::text
