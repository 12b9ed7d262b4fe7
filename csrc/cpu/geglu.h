// m = dropout(gelu(z) gate) in its four forms. A row of `z` holds z and then the gate.
#pragma once

#include "cpu/dropout.h"
#include "cpu/parallel.h"
#include "cpu/special.h"

namespace imkern::cpu {

template <class T, class At>
IMKERN_INLINE math::Gated<Vec<T>> load_gated(At i, Matrix<T> z, int64_t row) {
  return {i.load(z[row]), i.load(z[row] + z.cols / 2)};
}

template <class T, class At>
IMKERN_INLINE void store_gated(At i, Matrix<T> z, int64_t row, math::Gated<Vec<T>> v) {
  i.store(z[row], v.z);
  i.store(z[row] + z.cols / 2, v.gate);
}

// Calls body(row, i, z and the gate, normal(z), the row's mask) for each vector i of m.
template <class T, class Body>
void for_gated(Threads threads, Matrix<T> z, Dropout dropout, Body body) {
  parallel_rows(threads, z.rows, z.cols, [&](int64_t row) {
    const RowMask<T> mask = row_mask<T>(dropout, row);
    for_each<T>(z.cols / 2, [&](auto i) {
      const auto at = load_gated(i, z, row);
      body(row, i, at, normal(at.z), mask);
    });
  });
}

template <class T>
void geglu(Threads threads, Matrix<T> z, Dropout dropout, Matrix<T> m) {
  for_gated(threads, z, dropout, [=](int64_t row, auto i, auto at, auto n, auto mask) {
    i.store(m[row], mask(i.at, math::geglu(at, n)));
  });
}

template <class T>
void geglu_jvp(Threads threads, Matrix<T> z, Matrix<T> tz, Dropout dropout, Matrix<T> tm) {
  for_gated(threads, z, dropout, [=](int64_t row, auto i, auto at, auto n, auto mask) {
    i.store(tm[row], mask(i.at, math::geglu_jvp(at, n, load_gated(i, tz, row))));
  });
}

template <class T>
void geglu_vjp(Threads threads, Matrix<T> z, Matrix<T> dm, Dropout dropout, Matrix<T> dz) {
  for_gated(threads, z, dropout, [=](int64_t row, auto i, auto at, auto n, auto mask) {
    store_gated(i, dz, row, math::geglu_vjp(at, n, mask(i.at, i.load(dm[row]))));
  });
}

template <class T>
void geglu_vjp_tangent(Threads threads, Matrix<T> z, Matrix<T> dm, Matrix<T> tz, Matrix<T> tdm,
                       Dropout dropout, Matrix<T> tdz) {
  for_gated(threads, z, dropout, [=](int64_t row, auto i, auto at, auto n, auto mask) {
    const Vec<T> d = mask(i.at, i.load(dm[row])), td = mask(i.at, i.load(tdm[row]));
    store_gated(i, tdz, row, math::geglu_vjp_tangent(at, n, d, load_gated(i, tz, row), td));
  });
}

}  // namespace imkern::cpu
