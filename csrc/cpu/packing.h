// Laying out both sides of a packed product.
//
// The weight lies in the order in which it is read: blocks of kBlockColumns outputs by `depth`
// words, each as panels that are a tile wide. For Winograd's rule, the words of three lines take
// turns.
#pragma once

#include "cpu/dots.h"
#include "cpu/parallel.h"

namespace imkern::cpu {

// A step on so few rows would spend much of its time on waiting for other cores' cache lines, one
// after another. So it asks for them first.
IMKERN_INLINE bool are_few(Threads threads, int64_t rows) {
  return threads.count > 1 && rows <= 32;
}

struct PackedShape {
  int64_t words, depth, blocks;  // of a column; of a block; across the outputs

  template <class Tile>
  static PackedShape of(int64_t outputs, int64_t terms) {
    const int64_t words = round_up(ceil_div(terms, Tile::kTerms), Tile::kStep);
    // A block stays in L2, and a tile's rows in L1. Winograd's rule takes lines in threes.
    const int64_t most = Tile::kWinograd ? 768 : 384, step = Tile::kWinograd ? 3 * kLine : kLine;
    return {words, round_up(ceil_div(words, ceil_div(words, most)), step),
            ceil_div(outputs, kBlockColumns)};
  }

  int64_t size() const { return blocks * kBlockColumns * words; }
  // Where the block of these columns and words starts.
  int64_t offset(int64_t block, int64_t word) const {
    return (block * words + word) * kBlockColumns;
  }
  // Where a column starts in the block that starts at this word.
  template <class Tile>
  int64_t place(int64_t col, int64_t first) const {
    const int64_t panel = col % kBlockColumns / Tile::kWidth * Tile::kWidth;
    return offset(col / kBlockColumns, first) + panel * std::min(depth, words - first) +
           col % Tile::kWidth;
  }
};

// Of a converted row: its words, and a line for its Scaling. The lines are odd in number, so that a
// walk downwards meets every set of a cache.
template <class Tile>
int64_t converted_width(int64_t terms) {
  const int64_t words = round_up(ceil_div(terms, Tile::kTerms), Tile::kStep);
  return ((ceil_div(words, kLine) * Tile::kParts + 1) | 1) * kLine;
}

// That line is the row's last.
IMKERN_INLINE float* scaling_of(WordRows rows, int64_t row) {
  return rows.word(row, rows.row_stride - kLine);
}
template <class Sum>
IMKERN_INLINE void store_scaling(WordRows to, int64_t row, Scaling<Sum> scaling) {
  std::memcpy(scaling_of(to, row), &scaling, sizeof scaling);
}

template <class Tile, class Row>
IMKERN_INLINE void rotate_row(Row x, WordRows to, int64_t row) {
  store_scaling(to, row, rotate_to_words<Tile, false>(x, to[row]));
}

// Rotated rows need the `factors` of the weight that they will meet. They may be those of
// x - origin, if that has data.
template <class Tile>
void convert_rows(Threads threads, Activations x, Matrix<float> origin, const float* factors,
                  WordRows to) {
  const int64_t n = x.cols;
  x.visit([&](auto row_at) {
    parallel_rows(threads, to.rows, n, [&](int64_t row) {
      const auto from = row_at(row, 0);
      if constexpr (Tile::kRotated) {
        if (are_few(threads, to.rows)) {
          for (int64_t at = 0; row + 1 < to.rows && at < n; at += kLine << from.kIsBf16)
            prefetch_line(row_at(row + 1, 0).at(at));
          for (int64_t at = 0; at < to.row_stride; at += kLine) claim_line(to.word(row, at));
        }
        const BalancedRow<decltype(from)::kIsBf16> balanced{
            from, origin.data ? origin[row] : nullptr, factors, n};
        rotate_row<Tile>(balanced, to, row);
      } else {
        const int64_t end = ceil_div(n, Tile::kTerms * kLine) * Tile::kParts * kLine;
        for (int part = 1; part <= Tile::kParts; ++part)  // words past the row's end
          std::fill_n(to.word(row, end - part * kLine), kLine, 0.f);
        Tile::convert(from, n, to[row]);
      }
    });
  });
}

// Makes words of two terms: from neighbours along one row, or from two terms of a vector of rows.
struct InBf16 {
  IMKERN_INLINE Vec<float> along(int64_t, Vec<float> first, Vec<float> second) const {
    return paired_along(first, second);
  }
  IMKERN_INLINE Vec<float> across(int64_t, Vec<float> first, Vec<float> second) const {
    return paired(first, second);
  }
};

namespace packing_detail {

IMKERN_INLINE Vec<float> load(const float* from) { return Whole{0}.load(from); }
IMKERN_INLINE Vec<float> load(const BFloat16* from) { return load_bf16(from); }

// The first `count` values, which may be none, and then zeros.
template <class S>
Vec<float> load(const S* from, int64_t count) {
  if (count >= kLanes<float>) return load(from);
  if (count <= 0) return Vec<float>{};
  if constexpr (std::is_same_v<S, float>) return Tail{0, int(count)}.load(from);
  S some[kLanes<float>] = {};
  std::copy_n(from, count, some);
  return load(some);
}

// Makes words of `m`, which is [lines, terms] and is contiguous along either, a square of vectors
// at a time. store(line, word, square) gets a vector for each line or, with ByWord, for each word.
template <int Terms, bool ByWord, class S, class Pairs, class Store>
void for_squares(Threads threads, Matrix<S> m, int64_t lines, int64_t words, const Pairs& pairs,
                 Store store) {
  constexpr int n = kLanes<float>;
  const bool along_terms = m.col_stride == 1;
  const Matrix<S> rows = along_terms ? m : m.transposed();
  // Of a square. A task takes a strip of them along the rows, and fetches the next strip.
  const int height = along_terms ? n : n * Terms, width = along_terms ? n * Terms : n;
  const auto fill = [&](auto& square, int64_t line, auto at) __attribute__((always_inline)) {
    if (Terms == 1)
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) square[i] = at(i, 0);
    else if (along_terms)
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) square[i] = pairs.along(line + i, at(i, 0), at(i, n));
    else
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i) square[i] = pairs.across(line, at(2 * i, 0), at(2 * i + 1, 0));
  };
  parallel_tasks(threads, ceil_div(along_terms ? lines : words, n), [&](int64_t strip) {
    for (int64_t step = 0; step * n < (along_terms ? words : lines); ++step) {
      const int64_t row = strip * height, col = step * width, line = along_terms ? row : col;
      Vec<float> square[n];
      if (row + height <= rows.rows && col + width <= rows.cols) {
        const int64_t next = row + 2 * height <= rows.rows ? height * rows.row_stride : 0;
        fill(square, line, [&](int i, int j) __attribute__((always_inline)) {
          const S* const from = rows[row + i] + col + j;
          return prefetch_line(from + next), load(from);
        });
      } else {
        fill(square, line, [&](int i, int j) {
          return row + i < rows.rows ? load(rows[row + i] + col + j, rows.cols - col - j)
                                     : Vec<float>{};
        });
      }
      if (along_terms == ByWord) transpose_square<float>(square);
      store(line, (along_terms ? step : strip) * n, square);
    }
  });
}

}  // namespace packing_detail

// `from` is [outputs, terms], in fp32 or bf16. Rotated rows come as words, viewed as fp32.
template <class Tile, class S, class Pairs = InBf16>
void pack_weight(Threads threads, Matrix<S> from, float* to, const Pairs& pairs = {}) {
  constexpr int kTerms = Tile::kRotated ? 1 : Tile::kTerms;
  const auto shape = PackedShape::of<Tile>(from.rows, from.cols * (Tile::kTerms / kTerms));
  packing_detail::for_squares<kTerms, true>(
      threads, from, shape.blocks * kBlockColumns, shape.words, pairs,
      [&](int64_t col, int64_t word, const Vec<float>* square) __attribute__((always_inline)) {
        const int64_t first = word < shape.depth ? 0 : word / shape.depth * shape.depth;
        const int64_t depth = std::min(shape.depth, shape.words - first);
        const int64_t k = word - first, line = k / kLine;
        const bool in_turns = Tile::kWinograd && line < depth / kLine / 3 * 3;
        const int64_t place = in_turns ? line / 3 * 3 * kLine + k % kLine * 3 + line % 3 : k;
        const int64_t step = (in_turns ? 3 : 1) * Tile::kWidth;
        float* at = to + shape.template place<Tile>(col, first) + place * Tile::kWidth;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<float>; ++i, at += step)
          if (word + i < shape.words)
            prefetch_line(at + kLanes<float> * step), Whole{0}.store(at, square[i]);
      });
}

// As convert_rows, with nothing rotated, where `x` may be a transposed matrix.
template <class Tile, class Pairs = InBf16>
void convert_matrix(Threads threads, Matrix<float> x, WordRows to, const Pairs& pairs = {}) {
  packing_detail::for_squares<Tile::kTerms, false>(
      threads, x, x.rows, round_up(ceil_div(x.cols, Tile::kTerms), Tile::kStep), pairs,
      [&](int64_t row, int64_t word, const Vec<float>* square) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes<float>; ++i)
          if (float* const at = to.word(row + i, word); row + i < x.rows)
            prefetch_line(at + kLine * to.row_stride), Whole{0}.store(at, square[i]);
      });
}

}  // namespace imkern::cpu
