// Views of memory that someone else owns.
#pragma once

#include <cstdint>

namespace imkern::cpu {

template <class T>
struct Matrix {
  T* data;
  int64_t rows, cols;
  int64_t row_stride, col_stride = 1;  // in elements; at least one of them is 1

  T* operator[](int64_t row) const { return data + row * row_stride; }

  Matrix transposed() const { return {data, cols, rows, col_stride, row_stride}; }

  Matrix block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {data + row * row_stride + col * col_stride, height, width, row_stride, col_stride};
  }
};

// Sequence i is the rows from offsets[i] up to offsets[i + 1].
struct Sequences {
  const int64_t* offsets;
  int64_t count;

  int64_t length(int64_t i) const { return offsets[i + 1] - offsets[i]; }
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace imkern::cpu
