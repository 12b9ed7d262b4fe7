// int16 that stands in for bf16 in training, where a side is often converted for one product alone.
//
// Each row of either side has a unit of its own, as in rotation.h, but nothing is rotated. So a
// transposed side converts as fast as any, and the error is still well under bf16's.
#pragma once

#include "cpu/packed.h"

namespace imkern::cpu {

template <class Dot>
struct Unrotated : Dot {
  static_assert(Dot::kWinograd && Dot::kTerms == 2 && Dot::kRowTop == Dot::kWeightTop);
  static constexpr int kStep = 1;
  static constexpr bool kRotated = false;
};

namespace scaled_detail {

constexpr int kFloats = kLanes<float>;
// Rows in a task, which goes over them twice. Those of a transposed matrix are its columns, which
// memory gives faster when there are more.
constexpr int64_t kRows = kBlockColumns, kColumns = 3 * kBlockColumns;

struct Sizes {
  Peak peak;
  Vec<float> squares{};

  IMKERN_INLINE void add(Vec<float> v) { peak.add(v), squares += v * v; }
};

// Of a task's rows. It makes their words, as InBf16 does.
template <class Tile>
class Units {
 public:
  explicit Units(Matrix<float> m) {
    if (m.col_stride == 1) of_rows(m);
    else of_columns(m.transposed());
  }

  float operator[](int64_t row) const { return units_[row]; }
  IMKERN_INLINE Vec<float> along(int64_t row, Vec<float> first, Vec<float> second) const {
    constexpr auto lanes = std::make_index_sequence<kFloats>{};
    const float inverse = inverses_[row];
    return paired_integers(every_other<0>(first, second, lanes) * inverse,
                           every_other<1>(first, second, lanes) * inverse);
  }
  IMKERN_INLINE Vec<float> across(int64_t row, Vec<float> first, Vec<float> second) const {
    const Vec<float> inverses = Whole{row}.load(inverses_);
    return paired_integers(first * inverses, second * inverses);
  }

 private:
  void of_rows(Matrix<float> m) {
    for (int64_t row = 0; row < m.rows; ++row) {
      Sizes sizes;
      const float* const own = m[row];
      for_each<float>(m.cols, [&](auto i) { sizes.add(i.load(own)); });
      set(row, sizes.peak.value(), fold_lanes<float>(sizes.squares, std::plus<>{}), m.cols);
    }
  }

  void of_columns(Matrix<float> m) {
    constexpr int kAhead = 8;  // rows
    Sizes sizes[kColumns / kFloats];
    for (int64_t row = 0; row < m.rows; ++row) {
      const float *const own = m[row], *const later = m[std::min(row + kAhead, m.rows - 1)];
      for_each<float>(m.cols, [&](auto i) {
        prefetch_line(later + i.at), sizes[i.at / kFloats].add(i.load(own));
      });
    }
    for (int64_t col = 0; col < m.cols; ++col) {
      const Sizes& own = sizes[col / kFloats];
      set(col, own.peak.lanes()[col % kFloats], own.squares[col % kFloats], m.rows);
    }
  }

  // Where squares could leave fp32's range, the peak alone bounds the norm.
  void set(int64_t row, float peak, float squares, int64_t terms) {
    const bool in_range = peak > 1e-15f && peak < 1e15f;
    const float norm = in_range ? std::sqrt(squares) / peak : std::sqrt(float(terms));
    units_[row] = integer_unit(peak, norm, terms, Tile::kRowTop);
    inverses_[row] = units_[row] == 0 ? 0 : 1 / units_[row];
  }

  float units_[kColumns] = {}, inverses_[kColumns] = {};
};

// Calls body(first row, those rows, their Units).
template <class Tile, class Body>
void for_tasks(Threads threads, Matrix<float> m, Body body) {
  const int64_t step = m.col_stride == 1 ? kRows : kColumns;
  parallel_tasks(threads, ceil_div(m.rows, step), [&](int64_t task) {
    const Matrix<float> own = m.block(task * step, 0, std::min(step, m.rows - task * step), m.cols);
    body(task * step, own, Units<Tile>(own));
  });
}

}  // namespace scaled_detail

// Fills all of `w` but its bias and its factors. `from` may be a transposed matrix.
template <class Tile>
void pack_scaled(Threads threads, Matrix<float> from, PackedWeight w) {
  const auto shape = PackedShape::of<Tile>(from.rows, from.cols);
  scaled_detail::for_tasks<Tile>(threads, from, [&](int64_t first, auto own, const auto& units) {
    pack_weight<Tile>({1}, own, w.words + shape.offset(first / kBlockColumns, 0), units);
    for (int64_t j = 0; j < own.rows; ++j) w.scales[first + j] = units[j];
    for (int64_t col = 0; col < own.rows; col += scaled_detail::kFloats) {
      Words excess{};
      for (int64_t word = 0; word < shape.words; word += shape.depth) {
        const int64_t depth = std::min(shape.depth, shape.words - word);
        const float* at = w.words + shape.template place<Tile>(first + col, word);
        for (int64_t k = 0; k < depth / (3 * kLine) * kLine; ++k, at += 3 * Tile::kWidth)
          excess =
              Tile::add(excess, (Words)Whole{0}.load(at), (Words)Whole{Tile::kWidth}.load(at), 0);
      }
      Whole{first + col}.store(w.excesses, (Vec<float>)excess);
    }
  });
}

// The same for the left side.
template <class Tile>
void convert_scaled(Threads threads, Matrix<float> x, WordRows to) {
  const int64_t in_threes = ceil_div(x.cols, Tile::kTerms) / (3 * kLine) * 3 * kLine;
  scaled_detail::for_tasks<Tile>(threads, x, [&](int64_t first, auto own, const auto& units) {
    const WordRows rows = to.block(first, 0, own.rows);
    convert_matrix<Tile>({1}, own, rows, units);
    for (int64_t i = 0; i < own.rows; ++i) {
      const float* const words = rows.word(i, 0);
      Words excess{};
      for (int64_t k = 0; k < in_threes; k += 3 * kLine)
        excess =
            Tile::add(excess, (Words)Whole{k}.load(words), (Words)Whole{k + kLine}.load(words), 0);
      store_scaling<uint32_t>(rows, i, {units[i], fold_lanes<uint32_t>(excess, std::plus<>{})});
    }
  });
}

}  // namespace imkern::cpu
