// C = scale * A B, plus a bias or C itself, and then a skip or GELU.
//
// A is read in place. B is copied a block at a time into a buffer that stays in cache, while the
// block after it is prefetched under the arithmetic. That hides most of what prepacking would
// save, so weights need no second copy that could go stale.
//
// Each element of C is summed in an order that depends on A's width alone: a row's result is the
// same, bit for bit, whatever the other rows and the number of threads.
#pragma once

#include <algorithm>
#include <array>

#include "contract.h"
#include "cpu/parallel.h"
#include "cpu/special.h"

namespace imkern::cpu {

template <class T>
struct Epilogue {
  T scale = 1;
  bool add = false;         // add to what C holds
  const T* bias = nullptr;  // one for each column
};

// What is done to a finished tile of C while it is in L1. A matrix without data is left out.
template <class T>
struct Finish {
  Matrix<T> skip = {};       // is added to C
  Matrix<T> activated = {};  // gets GELU of C, and may be C itself

  Finish block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    const auto part = [&](Matrix<T> m) { return m.data ? m.block(row, col, height, width) : m; };
    return {part(skip), part(activated)};
  }

  void operator()(Matrix<T> c) const {
    for (int64_t row = 0; skip.data && row < c.rows; ++row)
      for_each<T>(c.cols, [&](auto i) { i.store(c[row], i.load(c[row]) + i.load(skip[row])); });
    for (int64_t row = 0; activated.data && row < c.rows; ++row)
      for_each<T>(c.cols, [&](auto i) {
        const Vec<T> z = i.load(c[row]);
        i.store(activated[row], math::gelu(z, normal(z)));
      });
  }
};

// to = fromᵀ, where the rows of both are contiguous.
template <class T>
void copy_transposed(Matrix<T> from, Matrix<T> to) {
  constexpr int lanes = kLanes<T>;
  for (int64_t row = 0; row < from.rows; row += lanes) {
    const int height = std::min<int64_t>(lanes, from.rows - row);
    for (int64_t col = 0; col < from.cols; col += lanes) {
      const int width = std::min<int64_t>(lanes, from.cols - col);
      if (height == lanes && width == lanes) {
        Vec<T> square[lanes];
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) square[i] = Whole{col}.load(from[row + i]);
        transpose_square<T>(square);
#pragma GCC unroll 16
        for (int i = 0; i < lanes; ++i) Whole{row}.store(to[col + i], square[i]);
      } else {  // the edges, which are most of a short text's keys
        Vec<T> square[lanes];
        for (int i = 0; i < lanes; ++i) {
          const T* const own = from[row + std::min(i, height - 1)];
          square[i] = width == lanes ? Whole{col}.load(own) : Tail{col, width}.load(own);
        }
        transpose_square<T>(square);
        for (int j = 0; j < width; ++j)
          if (height == lanes) Whole{row}.store(to[col + j], square[j]);
          else Tail{row, height}.store(to[col + j], square[j]);
      }
    }
  }
}

namespace gemm_detail {

// The tile of C that is held in registers, leaving some for a row of B and an element of A.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
// Rows of a block of B. It also bounds the length of a rounding chain.
constexpr int kDepth = 256;
constexpr int kCacheLine = 64;
// A block of B is this many panels, each as wide as a tile. A tile's rows of A meet all of them
// while in L1, so narrow vectors fetch A no more often than wide ones.
constexpr int kPanels = 256 / (kTileVectors * kVectorBytes);

template <class T>
constexpr int kWidth = kTileVectors* kLanes<T>;
template <class T>
constexpr int kBlockWidth = kPanels* kWidth<T>;

// Walks over a block in memory order, asking for it to be brought into L2.
class Prefetcher {
 public:
  Prefetcher() = default;

  template <class T>
  explicit Prefetcher(Matrix<T> block) {
    if (block.col_stride != 1) block = block.transposed();
    row_ = reinterpret_cast<uintptr_t>(block.data);
    stride_ = block.row_stride * sizeof(T);
    row_bytes_ = block.cols * sizeof(T);
    rows_left_ = block.rows;
  }

  bool done() const { return rows_left_ == 0; }

  IMKERN_INLINE void advance() {
    for (int i = 0; i < kLines; ++i)
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + at_ + i * kCacheLine), 0, 2);
    at_ += kLines * kCacheLine;
    if (at_ >= row_bytes_) at_ = 0, row_ += stride_, --rows_left_;
  }

 private:
  static constexpr int kLines = std::max(1, kTileVectors* kVectorBytes / kCacheLine);
  uintptr_t row_ = 0;
  int64_t stride_ = 0, row_bytes_ = 0, rows_left_ = 0, at_ = 0;
};

template <class T>
using Panel = T[kDepth * kWidth<T>];

template <class T>
void pack(Matrix<T> block, Panel<T>* panels) {
  const auto place = [&](int64_t k, int64_t col) {
    return panels[col / kWidth<T>] + k * kWidth<T> + col % kWidth<T>;
  };
  if (block.col_stride == 1) {
    for (int64_t k = 0; k < block.rows; ++k)
      for_each<T>(block.cols, [&](auto i) { Whole{0}.store(place(k, i.at), i.load(block[k])); });
    return;
  }
  // Unused lanes are multiplied too, and leftovers there could be slow subnormals.
  if (block.cols % kLanes<T>)
    for (int64_t k = 0; k < block.rows; ++k)
      Whole{0}.store(place(k, block.cols - block.cols % kLanes<T>), Vec<T>{});
  for (int64_t col = 0; col < block.cols; col += kWidth<T>) {
    const int64_t cols = std::min<int64_t>(kWidth<T>, block.cols - col);
    copy_transposed(block.block(0, col, block.rows, cols).transposed(),
                    {place(0, col), block.rows, cols, kWidth<T>});
  }
}

template <class T, int Rows, int Vectors>
void multiply_tile(const Matrix<T>& a, const T* packed, const Matrix<T>& c,
                   const Epilogue<T>& epilogue, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;  // a local copy lives in registers
  for (int i = 0; i < Rows; ++i)
    for (int j = 0; j < Vectors; ++j) __builtin_prefetch(c[i] + j * kLanes<T>, 1, 2);

  Vec<T> sums[Rows][Vectors] = {};
  const T* column = a.data;
  const auto term = [&]() __attribute__((always_inline)) {
    Vec<T> b[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) b[j] = Whole{j * kLanes<T>}.load(packed);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] += column[i * a.row_stride] * b[j];
    column += a.col_stride, packed += kWidth<T>;
  };
  const T* const end = packed + a.cols * kWidth<T>;
  for (int64_t k = 0; k < a.cols && !prefetcher.done(); ++k) {
    if (k % 2 == 0) prefetcher.advance();
    term();
  }
#pragma GCC unroll 1  // unrolled, it spills on AVX2
  while (packed != end) term();
  shared_prefetcher = prefetcher;

  const auto [scale, add, bias] = epilogue;
  const Matrix<T> out = c;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      const auto finish = [row = out[i], bias = bias, add = add, v = scale * sums[i][j]](auto at) {
        at.store(row, add ? v + at.load(row) : bias ? v + at.load(bias) : v);
      };
      if (j + 1 < Vectors || out.cols == Vectors * kLanes<T>) finish(Whole{j * kLanes<T>});
      else finish(Tail{j * kLanes<T>, int(out.cols % kLanes<T>)});
    }
}

template <class T, size_t... Shape>
constexpr auto tile_kernels(std::index_sequence<Shape...>) {
  return std::array{&multiply_tile<T, Shape / kTileVectors + 1, Shape % kTileVectors + 1>...};
}

}  // namespace gemm_detail

// On the calling thread. The rows of C are contiguous, and A has at least one column.
template <class T>
void gemm(Matrix<T> a, Matrix<T> b, Matrix<T> c, Epilogue<T> epilogue = {},
          const Finish<T>& finish = {}) {
  using namespace gemm_detail;
  static constexpr auto kernels =
      tile_kernels<T>(std::make_index_sequence<kTileRows * kTileVectors>{});
  alignas(kCacheLine) Panel<T> packed[kPanels];

  const int64_t layers = ceil_div(b.rows, kDepth), across = ceil_div(b.cols, kBlockWidth<T>);
  // Blocks are visited along B's contiguous direction.
  const auto corner = [&](int64_t n) {
    return b.col_stride == 1 ? std::pair{n / across * kDepth, n % across * kBlockWidth<T>}
                             : std::pair{n % layers * kDepth, n / layers * kBlockWidth<T>};
  };
  const auto block = [&](int64_t n) {
    const auto [k, col] = corner(n);
    return b.block(k, col, std::min<int64_t>(kDepth, b.rows - k),
                   std::min<int64_t>(kBlockWidth<T>, b.cols - col));
  };

  for (int64_t n = 0; n < layers * across; ++n) {
    const auto [k, first] = corner(n);
    const Matrix<T> current = block(n);
    pack(current, packed);
    Prefetcher prefetcher = n + 1 < layers * across ? Prefetcher(block(n + 1)) : Prefetcher();
    for (int64_t row = 0; row < c.rows; row += kTileRows) {
      const int64_t rows = std::min<int64_t>(kTileRows, c.rows - row);
      const Matrix<T> left = a.block(row, k, rows, current.rows);
      for (int64_t at = 0; at < current.cols; at += kWidth<T>) {
        const int64_t col = first + at, cols = std::min<int64_t>(kWidth<T>, current.cols - at);
        const Epilogue<T> here{epilogue.scale, epilogue.add || k > 0,
                               epilogue.bias ? epilogue.bias + col : nullptr};
        kernels[(rows - 1) * kTileVectors + ceil_div(cols, kLanes<T>) - 1](
            left, packed[at / kWidth<T>], c.block(row, col, rows, cols), here, prefetcher);
      }
      if (k + current.rows == b.rows)
        finish.block(row, first, rows, current.cols)(c.block(row, first, rows, current.cols));
    }
  }
}

// copy_transposed, in tasks.
template <class T>
void parallel_transpose(Threads threads, Matrix<T> from, Matrix<T> to) {
  constexpr int64_t kColumns = 64;
  parallel_tasks(threads, ceil_div(from.cols, kColumns), [&](int64_t task) {
    const int64_t col = task * kColumns, cols = std::min(kColumns, from.cols - col);
    copy_transposed(from.block(0, col, from.rows, cols), to.block(col, 0, cols, from.rows));
  });
}

// gemm, with C cut into tasks.
template <class T>
void parallel_gemm(Threads threads, Matrix<T> a, Matrix<T> b, Matrix<T> c, Epilogue<T> epilogue,
                   Finish<T> finish) {
  using namespace gemm_detail;
  if (c.rows == 0 || c.cols == 0) return;
  constexpr int64_t kTaskRows = 512, kTaskBlocks = 6;
  const int64_t down = ceil_div(c.rows, kTaskRows);
  const int64_t height = ceil_div(c.rows, down * kTileRows) * kTileRows;
  const int64_t width =
      std::min(kTaskBlocks, ceil_div(c.cols, kBlockWidth<T> * threads.count)) * kBlockWidth<T>;
  const int64_t across = ceil_div(c.cols, width);
  parallel_tasks(threads, ceil_div(c.rows, height) * across, [&](int64_t task) {
    const int64_t row = task / across * height, col = task % across * width;
    const int64_t rows = std::min(height, c.rows - row), cols = std::min(width, c.cols - col);
    gemm(a.block(row, 0, rows, a.cols), b.block(0, col, b.rows, cols),
         c.block(row, col, rows, cols),
         {epilogue.scale, epilogue.add, epilogue.bias ? epilogue.bias + col : nullptr},
         finish.block(row, col, rows, cols));
  });
}

}  // namespace imkern::cpu
