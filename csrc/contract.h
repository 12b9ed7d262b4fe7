// The values of imkern/runtime/contract.py, as views of memory that someone else owns.
// T is the precision of the state, and O that of the operands.
#pragma once

#include <cstdint>

#include "math/portable.h"

namespace imkern {

// 16-bit operands. Only a device knows how to compute with them.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
struct Matrix {
  T* data;
  int64_t rows, cols;
  int64_t row_stride, col_stride = 1;  // in elements; at least one of them is 1

  IMKERN_MATH T* operator[](int64_t row) const { return data + row * row_stride; }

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

// The default drops nothing.
struct Dropout {
  const int64_t* seed = nullptr;
  uint32_t site = 0, threshold = 0;
  double scale = 1;
};

template <class T>
struct Norm {
  const T *weight, *bias;  // the bias may be null
  T eps;
  Dropout dropout;
};

// Where T and O are the same, both may view the same memory.
template <class T, class O = T>
struct DualPrecision {
  Matrix<T> state;
  Matrix<O> operand;
};

template <class T, class O = T>
struct Branches {
  Matrix<T> skip;
  Matrix<O> branch;
};

template <class T>
struct Normed {
  Matrix<T> unit;
  T* rstd;  // as a tangent, that of log(rstd)
};

template <class T>
struct Residual {
  Matrix<T> r;
  T* squares;
};

template <class T>
struct Polyak {
  Matrix<T> g;
  T *size, *steepness;
};

// [tokens, half of a head's width]
template <class T>
struct Rotary {
  Matrix<T> cos, sin;
};

IMKERN_MATH int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace imkern
