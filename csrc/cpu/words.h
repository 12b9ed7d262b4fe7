// How the rows of a packed product's left side become 32-bit words, as its weight's columns are.
//
// A word of the weight holds kTerms neighbouring terms of a sum, and meets kParts words of a row.
// `convert` writes whole vectors. rotation.h has the forms that are more than a rounding.
#pragma once

#include <algorithm>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "contract.h"
#include "cpu/simd.h"

// A compiler this new comes with an assembler that knows VNNI, BF16 and AMX.
#if defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define IMKERN_NEW_INSTRUCTIONS
#endif

namespace imkern::cpu {

constexpr int kLine = 16;  // words in a cache line, which is also a row of an AMX tile

IMKERN_INLINE int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

template <class To, class From>
IMKERN_INLINE To read_as(const From* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The first line that starts at or after this word.
inline float* on_line(float* word) { return word + -uintptr_t(word) % 64 / sizeof(float); }

// This thread's memory for one use, which `Use` names. It starts at a line.
template <class Use>
float* scratch(size_t size) {
  static thread_local std::vector<float> room;
  if (room.size() < size + kLine) room.assign(size + kLine, 0);
  return on_line(room.data());
}

struct WordRow {
  char* start;
  int group;

  IMKERN_INLINE char* at(int64_t byte) const { return start + (byte & ~63) * group + (byte & 63); }
};

// A group of 1 or 16 rows takes turns in memory, a line at a time. With 16, each of AMX's tiles is
// dense, and the memory must hold whole groups.
struct WordRows {
  float* data;
  int64_t rows, row_stride;
  int group = 1;

  IMKERN_INLINE float* word(int64_t row, int64_t col) const {
    const int64_t within = row & (group - 1);
    return data + (row - within) * row_stride + within * kLine + (col & -kLine) * group +
           (col & (kLine - 1));
  }
  IMKERN_INLINE WordRow operator[](int64_t row) const {
    return {reinterpret_cast<char*>(word(row, 0)), group};
  }
  // It starts at a group and at a line.
  WordRows block(int64_t row, int64_t col, int64_t height) const {
    return {word(row, col), height, row_stride, group};
  }
};

// To the nearest bf16, ties to even, in the upper half of each lane.
IMKERN_INLINE Vec<uint32_t> rounded_to_bf16(Vec<float> x) {
  const auto bits = (Vec<uint32_t>)x;
  return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) & 0xFFFF0000;
}

#if defined(IMKERN_NEW_INSTRUCTIONS) && defined(__AVX512BW__)
#define IMKERN_ROUNDS_TO_BF16
// These instructions round as that does, but take subnormals for 0, as the products do.
IMKERN_INLINE bool has_bf16() {
  return __builtin_expect(!!__builtin_cpu_supports("avx512bf16"), 1);
}
IMKERN_INLINE __m512i narrowed_to_bf16(Vec<float> first, Vec<float> second) {
  __m512i both;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}
#endif

// A word of two bf16 terms in each lane: one from either vector.
IMKERN_INLINE Vec<float> paired(Vec<float> first, Vec<float> second) {
#if defined(IMKERN_ROUNDS_TO_BF16)
  const auto in_turn = (__m512i)(lane_numbers<uint32_t>() * 0x10001 + 0x100000);
  if (has_bf16())
    return (Vec<float>)_mm512_permutexvar_epi16(in_turn, narrowed_to_bf16(first, second));
#endif
  return (Vec<float>)(rounded_to_bf16(first) >> 16 | rounded_to_bf16(second));
}

// The same from neighbouring lanes, of the first vector and then of the second.
IMKERN_INLINE Vec<float> paired_along(Vec<float> first, Vec<float> second) {
#if defined(IMKERN_ROUNDS_TO_BF16)
  if (has_bf16()) return (Vec<float>)narrowed_to_bf16(first, second);
#endif
  constexpr auto lanes = std::make_index_sequence<kLanes<float>>{};
  return paired(every_other<0>(first, second, lanes), every_other<1>(first, second, lanes));
}

// In two's complement, for sizes below 2²². Adding the constant leaves an integer's bits.
IMKERN_INLINE Vec<uint32_t> nearest_integers(Vec<float> x) {
  return (Vec<uint32_t>)(x + 0x1.8p23f) - 0x4B400000;
}

// A word of two int16 terms in each lane: one from either vector.
IMKERN_INLINE Vec<float> paired_integers(Vec<float> first, Vec<float> second) {
  return (Vec<float>)((nearest_integers(first) & 0xFFFF) | nearest_integers(second) << 16);
}

// The lowest bytes of each lane. Left to itself, GCC narrows in pieces, or one lane at a time.
template <class Narrow>
IMKERN_INLINE void store_narrowed(void* to, Vec<uint32_t> lanes) {
#if defined(__AVX512BW__)
  if constexpr (sizeof(Narrow) == 1)
    _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)lanes));
  else _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtepi32_epi16(0xFFFF, (__m512i)lanes));
#elif defined(__AVX2__)
  const __m256i lowest =
      sizeof(Narrow) == 1 ? _mm256_set1_epi32(0x0C080400) : _mm256_set1_epi64x(0x0D0C090805040100);
  const __m256i both = _mm256_shuffle_epi8((__m256i)lanes, lowest);
  const __m128i low = _mm256_castsi256_si128(both), high = _mm256_extracti128_si256(both, 1);
  const __m128i narrow =
      sizeof(Narrow) == 1 ? _mm_unpacklo_epi32(low, high) : _mm_unpacklo_epi64(low, high);
  std::memcpy(to, &narrow, 8 * sizeof(Narrow));
#else
  const auto narrow = __builtin_convertvector(lanes, Vec<Narrow, float>);
  std::memcpy(to, &narrow, sizeof narrow);
#endif
}

IMKERN_INLINE void store_bf16(void* to, Vec<float> x) {
#if defined(IMKERN_ROUNDS_TO_BF16)
  if (has_bf16()) {
    __m256i narrow;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
    return _mm256_storeu_si256((__m256i*)to, narrow);
  }
#endif
  store_narrowed<uint16_t>(to, rounded_to_bf16(x) >> 16);
}

IMKERN_INLINE Vec<float> load_bf16(const void* from) {
#if defined(__AVX512BW__)
  const auto wide = _mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__)
  const auto wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  Vec<uint16_t, float> narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  const auto wide = __builtin_convertvector(narrow, Vec<uint32_t>);
#endif
  return (Vec<float>)((Vec<uint32_t>)wide << 16);
}

// What a product or attention reads or writes: fp32, or bf16 in words. Rows of bf16 are read and
// written in whole vectors, which start at a multiple of 16 columns.
struct Activations {
  WordRows words;
  int64_t cols;
  bool is_bf16;

  Activations(Matrix<float> m)
      : words{m.data, m.rows, m.row_stride}, cols(m.cols), is_bf16(false) {}
  Activations(WordRows words, int64_t cols) : words(words), cols(cols), is_bf16(true) {}

  template <bool IsBf16>
  struct Row {
    static constexpr bool kIsBf16 = IsBf16;
    WordRow words;
    int64_t first;  // column

    IMKERN_INLINE char* at(int64_t col) const {
      return IsBf16 ? words.at(2 * (first + col)) : words.start + 4 * (first + col);
    }
    template <class At>
    IMKERN_INLINE Vec<float> load(At i) const {
      if constexpr (IsBf16) return load_bf16(at(i.at));
      else return i.load(reinterpret_cast<const float*>(at(0)));
    }
    template <class At>
    IMKERN_INLINE void store(At i, Vec<float> v) const {
      if constexpr (IsBf16) store_bf16(at(i.at), v);
      else i.store(reinterpret_cast<float*>(at(0)), v);
    }
  };

  // Calls body(row_at), where row_at(row, first column) gives a Row of the right kind.
  template <class Body>
  IMKERN_INLINE void visit(Body body) const {
    const WordRows w = words;
    if (is_bf16) body([w](int64_t row, int64_t col) { return Row<true>{w[row], col}; });
    else body([w](int64_t row, int64_t col) { return Row<false>{w[row], col}; });
  }
};

template <int Terms, int Parts = 1>
struct FloatWords {
  using Sum = float;
  static constexpr int kTerms = Terms, kParts = Parts;
  static constexpr int kStep = 1;  // a row's words come in multiples of this
  static constexpr bool kScaled = false, kRotated = false, kWinograd = false;
};

// A product reads such rows where they are, so only attention converts them.
struct Fp32Words : FloatWords<1> {
  template <class Row>
  static void convert(Row x, int64_t n, WordRow words) {
    for_each<float>(n, [&](auto i) { Whole{0}.store((float*)words.at(4 * i.at), x.load(i)); });
  }
};

struct Bf16Words : FloatWords<2> {
  template <class Row>
  static void convert(Row x, int64_t n, WordRow words) {
    for_each<float>(n, [&](auto i) {
      if constexpr (Row::kIsBf16) std::memcpy(words.at(2 * i.at), x.at(i.at), 2 * kLanes<float>);
      else Activations::Row<true>{words, 0}.store(i, x.load(i));
    });
  }
};

// The same values, each in a word of its own, for a processor that multiplies only fp32.
struct WideBf16Words : FloatWords<2, 2> {
  template <class Row>
  static void convert(Row x, int64_t n, WordRow words) {
    for_each<float>(n, [&](auto i) {
      Whole{0}.store((uint32_t*)words.at(4 * i.at), rounded_to_bf16(x.load(i)));
    });
  }
};

}  // namespace imkern::cpu
