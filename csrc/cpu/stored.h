// Packing a side of a product from where a file or a tensor holds it, with no whole copy between.
#pragma once

#include <vector>

#include "cpu/packed.h"

namespace imkern::cpu {

// One output's terms. They need not be aligned, and `stride` is in bytes.
struct StoredRow {
  enum Type { kFloat32, kFloat16, kBFloat16 } type;
  const char* data;
  int64_t stride;
};

struct StoredRows {
  std::vector<StoredRow> each;
  int64_t rows, cols;
};

namespace stored_detail {

struct Widened;  // these name uses of `scratch`
struct Transposed;
struct Block;

inline float from_half(uint16_t half) {
  const uint32_t size = half & 0x7FFF, bias = size >= 0x7C00 ? 224 : 112;
  const uint32_t bits = (size << 13) + (bias << 23);
  const float value = size < 0x400 ? size * 0x1p-24f : read_as<float>(&bits);
  return half & 0x8000 ? -value : value;
}

inline void widen(StoredRow row, int64_t terms, float* to) {
  if (row.type == StoredRow::kFloat32 && row.stride == sizeof(float))
    return void(std::memcpy(to, row.data, terms * sizeof(float)));
  for (int64_t i = 0; i < terms; ++i) {
    const char* const at = row.data + i * row.stride;
    const uint16_t narrow = read_as<uint16_t>(at);
    const uint32_t shifted = uint32_t(narrow) << 16;
    to[i] = row.type == StoredRow::kFloat32   ? read_as<float>(at)
            : row.type == StoredRow::kFloat16 ? from_half(narrow)
                                              : read_as<float>(&shifted);
  }
}

// Calls body(j, row j in fp32) for the rows of this block of a product's outputs.
template <class Body>
void for_rows(const StoredRows& from, int64_t block, Body body) {
  float* const row = scratch<Widened>(from.cols);
  for (int64_t j = block * kBlockColumns; j < std::min(from.rows, (block + 1) * kBlockColumns); ++j)
    widen(from.each[j], from.cols, row), body(j, row);
}

// The same for a matrix, which may be a transposed one.
template <class Body>
void for_rows(Matrix<float> from, int64_t block, Body body) {
  const int64_t first = block * kBlockColumns;
  from = from.block(first, 0, std::min<int64_t>(kBlockColumns, from.rows - first), from.cols);
  const bool is_copied = from.col_stride != 1;
  if (is_copied) {
    const int64_t width = converted_width<Fp32Words>(from.cols);
    const WordRows copy{scratch<Transposed>(kBlockColumns * width), from.rows, width};
    convert_matrix<Fp32Words>({1}, from, copy);
    from = {copy.data, from.rows, from.cols, width};
  }
  for (int64_t j = 0; j < from.rows; ++j) {
    for (int64_t at = 0; !is_copied && j + 2 < from.rows && at < from.cols; at += kLine)
      prefetch_line(from[j + 2] + at);
    body(first + j, from[j]);
  }
}

// For each term, its size in the weight: the norm of its column, once each row has the peak 1.
// They are given as shares of the largest. A row that is 0 or not finite does not count.
template <class Weight>
std::vector<float> column_sizes(Threads threads, const Weight& from) {
  const int64_t terms = from.cols, blocks = ceil_div(from.rows, kBlockColumns);
  std::vector<float> squares(blocks * terms), sizes(terms);
  parallel_tasks(threads, blocks, [&](int64_t block) {
    for_rows(from, block, [terms, own = &squares[block * terms]](int64_t, const float* row) {
      Peak peak;
      for_each<float>(terms, [&](auto i) { peak.add(i.load(row)); });
      if (const float inverse = 1 / peak.value(); std::isnormal(inverse))
        for_each<float>(terms, [=](auto i) {
          const Vec<float> v = i.load(row) * inverse;
          i.store(own, i.load(own) + v * v);
        });
    });
  });
  for (int64_t block = 0; block < blocks; ++block)
    for_each<float>(terms, [sums = sizes.data(), own = &squares[block * terms]](auto i) {
      i.store(sums, i.load(sums) + i.load(own));
    });
  const float most = std::max(largest(sizes.data(), terms), 1.f);
  for (float& size : sizes) size = std::sqrt(std::max(size / most, 1e-30f));
  return sizes;
}

}  // namespace stored_detail

// Fills all of `w` but its bias, from StoredRows or a Matrix. Its factors start as whatever would
// level the rows' channels.
//
// A channel that the weight makes little of is often large in the rows. With `balance`, the factors
// move that difference to the rows. For floats they move all of it, so no scaling of the channels
// changes the error. For integers they move half of it, which rounds real models best.
template <class Tile, class Weight>
void pack_stored(Threads threads, const Weight& from, PackedWeight w, bool balance = true) {
  const int64_t terms = from.cols, stride = converted_width<Fp32Words>(terms + kRotationStep);
  const auto shape = PackedShape::of<Tile>(from.rows, terms);
  std::vector<float> inverses(terms, 1);
  if constexpr (Tile::kRotated) {
    if (balance) inverses = stored_detail::column_sizes(threads, from);
    for (int64_t k = 0; k < terms; ++k) {
      w.factors[k] *= sign_at(k) * (Tile::kTerms == 1 ? inverses[k] : std::sqrt(inverses[k]));
      inverses[k] = 1 / w.factors[k];
    }
  }
  parallel_tasks(threads, shape.blocks, [&](int64_t block) {
    const int64_t first = block * kBlockColumns;
    const Matrix<float> wide{scratch<stored_detail::Block>(kBlockColumns * stride),
                             std::min<int64_t>(kBlockColumns, from.rows - first),
                             Tile::kRotated ? shape.words : terms, stride};
    stored_detail::for_rows(from, block, [&](int64_t j, float* row) {
      if constexpr (Tile::kRotated) {
        const BalancedRow<false> balanced{{{(char*)row, 1}, 0}, nullptr, inverses.data(), terms};
        const auto [scale, excess] =
            rotate_to_words<Tile, true>(balanced, {(char*)wide[j - first], 1});
        w.scales[j] = scale, std::memcpy(w.excesses + j, &excess, sizeof excess);
      } else {
        std::copy_n(row, terms, wide[j - first]);
      }
    });
    pack_weight<Tile>({1}, wide, w.words + shape.offset(block, 0));
  });
}

// As convert_rows, where `x` is a transposed matrix.
template <class Tile>
void convert_transposed(Threads threads, Matrix<float> x, const float* factors, WordRows to) {
  if constexpr (!Tile::kRotated) return convert_matrix<Tile>(threads, x, to);
  else
    parallel_tasks(threads, ceil_div(x.rows, kBlockColumns), [&](int64_t block) {
      stored_detail::for_rows(x, block, [&](int64_t j, float* row) {
        rotate_row<Tile>(BalancedRow<false>{{{(char*)row, 1}, 0}, nullptr, factors, x.cols}, to, j);
      });
    });
}

}  // namespace imkern::cpu
