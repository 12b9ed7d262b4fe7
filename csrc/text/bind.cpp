// The decoder, for Python. Threads may share one: it learns only under the interpreter's lock.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "text/decoder.h"

namespace py = pybind11;
using namespace imkern::text;

namespace {

using Groups = std::vector<std::pair<int, std::u32string>>;  // a number, and words between spaces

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

py::bytes bytes_of(const std::vector<int32_t>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int32_t)};
}

struct Decoder {
  Knowledge known;
  Characters characters;

  Reading read(const py::str& text, std::string_view spared, int caution, bool with_spans) {
    const std::u32string given = characters_of(text);
    if (!spared.empty() && spared.size() != given.size())
      throw py::value_error("imkern's decoder needs a byte for each character, or none");
    for (const char32_t c : given) characters.learn(c);  // which may call Python, and so yield
    // Winning the lock back can take longer than a short text does.
    constexpr size_t kShort = 256;
    std::optional<py::gil_scoped_release> released;
    if (given.size() > kShort) released.emplace();
    return decode({known, characters, {given, spared}, std::clamp(caution, 0, 1000), with_spans});
  }
};

}  // namespace

PYBIND11_MODULE(IMKERN_MODULE, m) {
  using Described = std::tuple<int, uint32_t, std::string, int, bool>;
  py::class_<Decoder>(m, "Decoder")
      .def(py::init([](int format, const Groups& costs, const Groups& pairs,
                       decltype(Knowledge::drawings) drawings, std::array<uint32_t, 26> touching,
                       std::function<Described(uint32_t)> describe) {
        const auto character = [describe](char32_t c) {
          const auto [kind, lower, letters, script, is_rare] = describe(c);
          Character described{Kind(kind), uint8_t(script), is_rare, {}, lower};
          letters.copy(described.letters.data(), described.letters.size());
          return described;
        };
        return Decoder{{format, vocabulary_of(costs, pairs), drawings, touching},
                       Characters(character)};
      }))
      .def("read", [](Decoder& decoder, const py::str& text, const py::bytes& spared, int caution,
                      bool with_spans) {
        const Reading reading = decoder.read(text, std::string_view(spared), caution, with_spans);
        return py::make_tuple(text_of(reading.text), reading.cost, reading.work,
                              bytes_of(reading.starts), bytes_of(reading.ends));
      });
}
