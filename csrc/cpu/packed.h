// C = scale * A Wᵀ + bias + skip, and maybe its GELU, for sides that packing.h has laid out.
//
// As in gemm.h, a row's result does not depend on the other rows or on the threads.
#pragma once

#include <iterator>
#include <utility>

#include "cpu/gemm.h"
#include "cpu/packing.h"

namespace imkern::cpu {

// The next three arrays after `words` have a number for each column of every block, and `factors`
// has one for each term. The bias may be null. `scales` and `excesses` are for scaled rows, and
// `factors` for those that are rotated too.
struct PackedWeight {
  float *words, *bias, *scales, *excesses, *factors;
};

// Where the sums go. A matrix without data is left out, and either may be C itself.
struct Results {
  Activations c;
  Finish<float> finish = {};
  bool approximate_gelu = false;  // C then gets only `approximate_gelu` of its value
  float scale = 1;
};

namespace packed_detail {

constexpr int64_t kMostRows = 288;  // of a band

// Ends these rows of a block of columns, whose sums lie one below the other. Most tiles are a whole
// block wide and have no exact GELU, and Common says so, which leaves their loop with few branches.
template <class Sum, bool Scaled, bool Common, bool Approximate>
void write_rows(const Sum* sums, WordRows a, const PackedWeight& w, const Results& to,
                int64_t first, int64_t last, int64_t block, int64_t cols) {
  alignas(64) static constexpr float kZeros[kBlockColumns] = {};
  const int64_t col = block * kBlockColumns;
  const float* const bias = w.bias ? w.bias + col : kZeros;
  const float* const scales = Scaled ? w.scales + col : nullptr;
  const float* const excesses = Scaled ? w.excesses + col : nullptr;
  const Matrix<float> skip = to.finish.skip, activated = to.finish.activated;
  to.c.visit([&](auto row_at) __attribute__((always_inline)) {
    for (int64_t row = first; row < last; ++row, sums += kBlockColumns) {
      Scaling<Sum> own{to.scale, 0};
      if constexpr (Scaled) own = read_as<Scaling<Sum>>(scaling_of(a, row)), own.scale *= to.scale;
      const auto c = row_at(row, col);
      const float* const added = skip.data ? skip[row] + col : kZeros;
      const auto end = [=](auto i) __attribute__((always_inline)) {
        const Whole all{i.at};
        Vec<float> v = all.load(bias);
        if constexpr (Scaled) {
          const Vec<Sum> sum = all.load(sums) - own.excess - (Vec<Sum>)all.load(excesses);
          using Signed = std::conditional_t<std::is_integral_v<Sum>, int32_t, float>;
          v += __builtin_convertvector((Vec<Signed>)sum, Vec<float>) * own.scale * all.load(scales);
        } else {
          v += all.load(sums) * own.scale;
        }
        v += i.load(added);
        c.store(i, Approximate ? approximate_gelu(v) : v);
        if (!Common && activated.data) i.store(activated[row] + col, math::gelu(v, normal(v)));
      };
      if constexpr (Common)
#pragma GCC unroll 4
        for (int at = 0; at < kBlockColumns; at += kLanes<float>) end(Whole{at});
      else for_each<float>(cols, end);
    }
  });
}

template <class Sum, bool Scaled>
auto writer(const Results& to, int64_t cols) {
  const bool common = cols == kBlockColumns && !to.finish.activated.data;
  if (to.approximate_gelu)
    return common ? write_rows<Sum, Scaled, true, true> : write_rows<Sum, Scaled, false, true>;
  return common ? write_rows<Sum, Scaled, true, false> : write_rows<Sum, Scaled, false, false>;
}

// So that the rows arrive while their sums are made.
inline void prefetch(const Results& to, int64_t first, int64_t last, int64_t col, int64_t cols) {
  const Matrix<float> skip = to.finish.skip;
  const int shift = to.c.is_bf16;
  for (int64_t row = first; row < last; ++row) {
    const WordRow c = to.c.words[row];
    for (int64_t at = 4 * col >> shift; at < 4 * (col + cols) >> shift; at += 64)
      claim_line(c.at(at));
    for (int64_t at = 0; skip.data && skip.data != to.c.words.data && at < cols; at += kLine)
      prefetch_line(skip[row] + col + at);
  }
}

// The rows from `first` up to `last`, at most kMostRows, for one block of columns. `next` is the
// block that this thread will likely take next, or null if that is the neighbour in memory.
template <class Tile>
void multiply_block(Tile& tile, WordRows a, PackedWeight w, PackedShape shape, const Results& to,
                    int64_t first, int64_t last, int64_t block, const float* next) {
  using Sum = typename Tile::Sum;
  alignas(64) Sum sums[kMostRows * kBlockColumns];
  const int64_t tiles = ceil_div(last - first, Tile::kRows), begin = block * kBlockColumns;
  const int64_t cols = std::min<int64_t>(kBlockColumns, to.c.cols - begin);
  const auto write = writer<Sum, Tile::kScaled>(to, cols);
  const Sum* ready = nullptr;  // the sums of the rows from `written` up to `summed`
  int64_t written = first, summed = first;
  const auto write_some = [&](int64_t most) {
    const int64_t rows = std::min(most, summed - written);
    if (rows) write(ready, a, w, to, written, written + rows, block, cols);
    written += rows, ready += rows * kBlockColumns;
  };
  for (int64_t word = 0; word < shape.words; word += shape.depth) {
    const int64_t depth = std::min(shape.depth, shape.words - word);
    const bool ends = word + depth == shape.words;
    const float* const panels = w.words + shape.offset(block, word);
    Lookahead ahead{uintptr_t(ends && next ? next : panels + depth * kBlockColumns),
                    ceil_div(Tile::kWidth * sizeof(float), tiles)};
    const int64_t share = ceil_div(Tile::kRows * Tile::kWidth * Tile::kStep, depth * kBlockColumns);
    for (int64_t number = 0, row = first; number < tiles; ++number) {
      const int64_t even = round_up(ceil_div(last - row, tiles - number), Tile::kGroup);
      const int64_t rows = std::min(even, last - row);
      // With one block along the words, no sums wait for another, and two tiles' room will do.
      Sum* const own =
          sums + (depth < shape.words ? row - first : number % 2 * Tile::kRows) * kBlockColumns;
      if (ends) prefetch(to, row, row + rows, begin, cols);
      for (int64_t col = 0; col < cols; col += Tile::kWidth)
        tile.multiply(a.block(row, word * Tile::kParts, rows), panels + col * depth, depth, ahead,
                      Matrix<Sum>{own + col, rows, cols - col, kBlockColumns}, word > 0,
                      [&] { write_some(share); });
      write_some(Tile::kRows);
      row += rows;
      if (ends) ready = own, summed = row;
      if (!Tile::kOverlaps) write_some(Tile::kRows);
    }
  }
  write_some(Tile::kRows);
}

// The same for all of `a`, if that is at most two of Winograd's tiles. They are through a block so
// soon that its way from L2 would hold them up. So they take each short stretch of a panel in turn,
// while the next comes from memory straight to L1.
template <class Tile>
void stream_block(WordRows a, PackedWeight w, PackedShape shape, const Results& to, int64_t block,
                  const float* next) {
  using Sum = typename Tile::Sum;
  constexpr int64_t kStretch = 6 * kLine, kWordBytes = Tile::kWidth * sizeof(float);
  alignas(64) Sum sums[2 * Tile::kRows * kBlockColumns], carried[std::size(sums)];
  const int64_t tiles = ceil_div(a.rows, Tile::kRows), height = ceil_div(a.rows, tiles);
  const int64_t begin = block * kBlockColumns;
  const int64_t cols = std::min<int64_t>(kBlockColumns, to.c.cols - begin);
  const auto end = uintptr_t(w.words + shape.offset(block + 1, 0));
  Lookahead ahead{uintptr_t(w.words + shape.offset(block, 0)) + kStretch * kWordBytes * 3 / 2,
                  kWordBytes / tiles};
  prefetch(to, 0, a.rows, begin, cols);
  for (int64_t word = 0; word < shape.words; word += shape.depth) {
    const int64_t depth = std::min(shape.depth, shape.words - word);
    for (int64_t col = 0; col < cols; col += Tile::kWidth)
      for (int64_t k = 0; k < depth; k += kStretch)
        for (int64_t row = 0; row < a.rows; row += height) {
          if (next && ahead.at >= end) ahead.at = uintptr_t(std::exchange(next, nullptr));
          const int64_t rows = std::min(height, a.rows - row), at = row * kBlockColumns + col;
          const bool ends = k + kStretch >= depth;
          Tile::resume(a.block(row, word + k, rows),
                       w.words + shape.offset(block, word) + col * depth + k * Tile::kWidth,
                       std::min(kStretch, depth - k), ahead, k ? carried + at : nullptr,
                       {(ends ? sums : carried) + at, rows, cols - col, kBlockColumns},
                       ends && word > 0);
        }
  }
  writer<Sum, Tile::kScaled>(to, cols)(sums, a, w, to, 0, a.rows, block, cols);
}

}  // namespace packed_detail

// `next` has the words of the product that follows, with a row for each block. With their last
// blocks here, the threads fetch their first ones there.
template <class Tile>
void packed_gemm(Threads threads, WordRows a, int64_t terms, PackedWeight w, const Results& to,
                 Matrix<float> next = {}) {
  if (a.rows == 0) return;
  const auto shape = PackedShape::of<Tile>(to.c.cols, terms);
  // A band of rows reads the whole weight, so there are no more than caches and threads call for.
  constexpr int64_t kFewestRows = 24;
  const int64_t for_threads =
      std::min(ceil_div(2 * threads.count, shape.blocks), a.rows / kFewestRows);
  constexpr int64_t kMostRows = packed_detail::kMostRows / Tile::kRows * Tile::kRows;
  const int64_t bands = std::max(ceil_div(a.rows, kMostRows), for_threads);
  const int64_t height = round_up(ceil_div(a.rows, bands), Tile::kRows);
  const int64_t tasks = ceil_div(a.rows, height) * shape.blocks;
  parallel_tasks(threads, tasks, [&](int64_t task) {
    const int64_t owner = Team::owner(task, tasks, threads.count);
    const auto start = [&](int64_t member, int64_t of) {
      return Team::first_task(member, of, threads.count);
    };
    if (are_few(threads, a.rows) && task == start(owner, tasks))
      for (int64_t word = 0; word < shape.words * Tile::kParts; word += kLine)
        for (int64_t row = 0; row < a.rows; ++row) prefetch_line(a.word(row, word));
    const bool leaves = next.data && tasks == shape.blocks && task + 1 == start(owner + 1, tasks);
    const float* const after = leaves ? next[start(owner, next.rows)] : nullptr;
    if constexpr (Tile::kWinograd)
      if (a.rows <= 2 * Tile::kRows)
        return packed_detail::stream_block<Tile>(a, w, shape, to, task, after);
    Tile tile;
    const int64_t row = task / shape.blocks * height;
    packed_detail::multiply_block(tile, a, w, shape, to, row, std::min(row + height, a.rows),
                                  task % shape.blocks, after);
  });
}

// gemm.h's `gemm`, with both sides rounded as the tile needs them.
template <class Tile>
void gemm_on_tiles(Matrix<float> a, Matrix<float> b, Matrix<float> c, Epilogue<float> epilogue) {
  const int64_t width = converted_width<Tile>(a.cols), left = round_up(a.rows, kLine) * width;
  const size_t size = left + PackedShape::of<Tile>(b.cols, a.cols).size();
  const WordRows rows{scratch<Tile>(size), a.rows, width, Tile::kGroup};
  convert_matrix<Tile>({1}, a, rows);
  pack_weight<Tile>({1}, b.transposed(), rows.data + left);
  packed_gemm<Tile>({1}, rows, a.cols, {rows.data + left},
                    {c, {epilogue.add ? c : Matrix<float>{}}, false, epilogue.scale});
}

}  // namespace imkern::cpu
