// The solvers' update of h. Matrices are [tokens, hidden]; arrays have one number for each token.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "math/step.h"

namespace imkern::cpu {

// Replaces each row's share by total(first row, sum over its sequence).
template <class T, class Total>
void spread_totals(Sequences sequences, T* shares, Total total) {
  for (int64_t i = 0; i < sequences.count; ++i) {
    const int64_t first = sequences.offsets[i], last = sequences.offsets[i + 1];
    if (first == last) continue;
    const double sum = std::accumulate(shares + first, shares + last, 0.0);
    std::fill(shares + first, shares + last, total(first, T(sum)));
  }
}

template <class T>
void fixed_step(Threads threads, Matrix<T> h, Matrix<T> r, Matrix<T> dh, math::Field<T> field, T lr,
                DualPrecision<T> next) {
  parallel_rows(threads, h.rows, h.cols, [&](int64_t row) {
    for_each<T>(h.cols, [=](auto i) {
      i.store(next.state[row],
              i.load(h[row]) - lr * math::slope(i.load(r[row]), i.load(dh[row]), field));
    });
  });
}

template <class T>
void polyak_step(Threads threads, Matrix<T> h, Residual<T> residual, Matrix<T> dh,
                 math::Field<T> field, T lr, Sequences sequences, DualPrecision<T> next,
                 Polyak<T> step) {
  const Matrix<T> g = step.g, r = residual.r;
  parallel_rows(threads, h.rows, h.cols, [&](int64_t row) {
    for_each<T>(h.cols, [=](auto i) {
      i.store(g[row], math::slope(i.load(r[row]), i.load(dh[row]), field));
    });
    step.steepness[row] = dot(g[row], g[row], g.cols);
    step.size[row] = residual.squares[row];
  });
  spread_totals(sequences, step.steepness, [](int64_t, T sum) { return sum; });
  spread_totals(sequences, step.size, [&](int64_t row, T sum) {
    return math::polyak_size(sum, step.steepness[row], lr);
  });
  parallel_rows(threads, h.rows, h.cols, [&](int64_t row) {
    const T size = step.size[row];
    for_each<T>(h.cols,
                [=](auto i) { i.store(next.state[row], i.load(h[row]) - size * i.load(g[row])); });
  });
}

template <class T>
void polyak_step_vjp(Threads threads, Polyak<T> step, Matrix<T> c, T lr, Sequences sequences,
                     DualPrecision<T> v, T* k) {
  const Matrix<T> g = step.g;
  parallel_rows(threads, c.rows, c.cols,
                [&](int64_t row) { k[row] = dot(c[row], g[row], c.cols); });
  spread_totals(sequences, k, [&](int64_t row, T sum) {
    return math::polyak_k(sum, step.steepness[row], step.size[row], lr);
  });
  parallel_rows(threads, c.rows, c.cols, [&](int64_t row) {
    for_each<T>(c.cols, [=](auto i) {
      i.store(v.state[row], math::polyak_direction(i.load(c[row]), i.load(g[row]), k[row],
                                                   step.steepness[row], step.size[row]));
    });
  });
}

}  // namespace imkern::cpu
