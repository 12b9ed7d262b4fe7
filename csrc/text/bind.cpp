// The decoder, for Python. Threads may share one: it changes only under the interpreter's lock.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "text/decoder.h"

namespace py = pybind11;
using namespace imkern::text;

namespace {

using Groups = std::vector<std::pair<int, std::u32string>>;  // a number, and words between spaces
using Spans = std::vector<std::pair<int, int>>;

template <class Visit>
void for_words(Text text, Visit visit) {
  for (size_t start = 0, end; start < text.size(); start = end + 1) {
    end = std::min(text.find(U' ', start), text.size());
    if (end > start) visit(text.substr(start, end - start));
  }
}

Vocabulary vocabulary_of(const Groups& costs, const Groups& pairs) {
  constexpr size_t kLongest = 30;
  std::vector<Word> words;
  for (const auto& group : costs)
    for_words(group.second, [&](Text word) {
      if (word.size() <= kLongest)
        words.push_back({std::u32string(word), std::clamp(group.first, 1, 1000)});
    });
  Vocabulary vocabulary(std::move(words));
  std::vector<std::array<int, 3>> bonuses;
  for (const auto& group : pairs) {
    int first = -1, count = 0;
    for_words(group.second, [&](Text text) {
      const int word = vocabulary.find(text);
      if (count++ % 2 && first >= 0 && word >= 0)
        bonuses.push_back({first, word, std::clamp(group.first, 0, cost::kMostBonus)});
      first = word;
    });
  }
  vocabulary.set_pairs(std::move(bonuses));
  return vocabulary;
}

// Python's own conversion goes through a codec, which would refuse half of a surrogate pair.
std::u32string characters_of(const py::str& text) {
  std::u32string characters(PyUnicode_GetLength(text.ptr()), 0);
  if (characters.size() > 1 << 24) throw py::value_error("imkern's decoder needs a shorter text");
  PyUnicode_AsUCS4(text.ptr(), reinterpret_cast<Py_UCS4*>(characters.data()), characters.size(), 0);
  return characters;
}

py::str text_of(const std::u32string& characters) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, characters.data(), characters.size()));
}

struct Decoder {
  Knowledge known;
  Alphabet alphabet;

  Reading read(const py::str& text, const Spans& kept, int caution) {
    Cells cells = alphabet.cells(characters_of(text));  // which may call Python, and so yield
    // Winning the lock back can take longer than a short text does.
    constexpr size_t kLong = 4096;
    std::optional<py::gil_scoped_release> released;
    if (cells.size() > kLong) released.emplace();
    return decode(known, std::move(cells), kept, std::clamp(caution, 0, 1000));
  }
};

}  // namespace

PYBIND11_MODULE(IMKERN_MODULE, m) {
  using Described = std::tuple<int, uint32_t, std::string>;
  py::class_<Decoder>(m, "Decoder")
      .def(py::init([](const Groups& costs, const Groups& pairs,
                       decltype(Knowledge::drawings) drawings, std::array<uint32_t, 26> touching,
                       std::function<Described(uint32_t)> describe) {
        const auto character = [describe](char32_t c) {
          const auto [kind, lower, letters] = describe(c);
          return Character{Kind(kind), lower, letters};
        };
        return Decoder{{vocabulary_of(costs, pairs), drawings, touching}, Alphabet(character)};
      }))
      .def("read",
           [](Decoder& decoder, const py::str& text, const Spans& kept, int caution) {
             const Reading reading = decoder.read(text, kept, caution);
             return py::make_tuple(reading.cost, text_of(reading.text));
           })
      .def("spans", [](Decoder& decoder, const py::str& text, const Spans& kept, int caution) {
        const Reading reading = decoder.read(text, kept, caution);
        return py::make_tuple(reading.starts, reading.ends);
      });
}
