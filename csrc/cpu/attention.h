// context = dropout(p) v, with p = softmax(s) and s = q kᵀ / √width, in its four forms.
//
// A task is one head of one sequence. It takes a block of queries at a time against all the keys,
// so scratch memory grows linearly with length, and no two tasks write the same element.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/dropout.h"
#include "cpu/gemm.h"
#include "cpu/special.h"
#include "math/softmax.h"

namespace imkern::cpu {

struct Heads {
  Sequences sequences;
  int64_t number;
  Dropout dropout;
};

template <class T>
struct Qkv {
  Matrix<T> q, k, v;
};

template <class T>
class QueryBlock {
 public:
  static constexpr int64_t kQueries = 96;

  QueryBlock(const Heads& heads, Matrix<T> qkv, int64_t sequence, int64_t head, int64_t skipped,
             T* scratch)
      : dropout_(heads.dropout),
        head_(head),
        width_(qkv.cols / 3 / heads.number),
        first_key_(heads.sequences.offsets[sequence]),
        first_query_(first_key_ + skipped),
        scratch_(scratch),
        scale_(1 / std::sqrt(T(width_))),
        keys(heads.sequences.length(sequence)),
        queries(std::min(kQueries, keys - skipped)),
        at(split(qkv)) {}

  // This block's part of a [tokens, hidden] matrix.
  Matrix<T> own(Matrix<T> all) const {
    return all.block(first_query_, head_ * width_, queries, width_);
  }

  // This block's queries, and all its sequence's keys and values, of a [tokens, 3 hidden] matrix.
  Qkv<T> split(Matrix<T> qkv) const {
    const int64_t hidden = qkv.cols / 3, col = head_ * width_;
    return {own(qkv), qkv.block(first_key_, hidden + col, keys, width_),
            qkv.block(first_key_, 2 * hidden + col, keys, width_)};
  }

  // A query's element of a [tokens, heads] matrix.
  T& scalar(Matrix<T> all, int64_t row) const { return all[first_query_ + row][head_]; }

  // The methods that return a matrix take a fresh [queries, keys] tile from the scratch.

  Matrix<T> outer(Matrix<T> a, Matrix<T> b, T scale = 1) {
    const Matrix<T> tile{scratch_, queries, keys, keys};
    scratch_ += queries * keys;
    gemm(a, b.transposed(), tile, {scale});
    return tile;
  }

  // The tangent of outer(a, b).
  Matrix<T> outer_tangent(Matrix<T> a, Matrix<T> b, Matrix<T> ta, Matrix<T> tb, T scale = 1) {
    const Matrix<T> tile = outer(ta, b, scale);
    gemm(a, tb.transposed(), tile, {scale, true});
    return tile;
  }

  // p. With whole rows at hand it is normalised afresh, which rounds less than exp(s - lse).
  Matrix<T> probabilities(Matrix<T> lse = {}) {
    const Matrix<T> p = outer(at.q, at.k, scale_);
    for (int64_t row = 0; row < queries; ++row) {
      const T top = largest(p[row], keys);
      const T total = sum<T>(keys, [&](auto i) {
        const Vec<T> e = exp(i.pad(i.load(p[row]), top) - top);
        i.store(p[row], e);
        return e;
      });
      for_each<T>(keys, [&](auto i) { i.store(p[row], i.load(p[row]) * (1 / total)); });
      if (lse.data) scalar(lse, row) = top + std::log(total);
    }
    return p;
  }

  Matrix<T> probability_tangents(Matrix<T> p, const Qkv<T>& t, Matrix<T> tlse = {}) {
    const Matrix<T> tp = outer_tangent(at.q, at.k, t.q, t.k, scale_);
    for (int64_t row = 0; row < queries; ++row) {
      const T mean = through_softmax(p[row], tp[row]);
      if (tlse.data) scalar(tlse, row) = mean;
    }
    return tp;
  }

  // Applies softmax's Jacobian to a row in place, and returns the row's mean under p.
  T through_softmax(const T* p, T* w) const {
    const T mean = dot(p, w, keys);
    for_each<T>(keys, [&](auto i) { i.store(w, math::softmax_vjp(i.load(p), i.load(w), mean)); });
    return mean;
  }

  // In place.
  Matrix<T> drop(Matrix<T> tile) const {
    for (int64_t row = 0; dropout_.threshold && row < queries; ++row) {
      const RowMask<T> mask = row_mask<T>(dropout_, first_query_ + row, head_);
      for_each<T>(keys, [&](auto i) { i.store(tile[row], mask(i.at, i.load(tile[row]))); });
    }
    return tile;
  }

  // d.q = ds of.k, d.k += dsᵀ of.q and d.v += pᵀ dcontext, the first two scaled like s.
  // A block's first call overwrites d.q, and the first block's first call d.k and d.v too.
  void pull_back(Matrix<T> ds, const Qkv<T>& of, Matrix<T> p, Matrix<T> dcontext, const Qkv<T>& d) {
    const bool add_keys = pulled_ || first_query_ > first_key_;
    gemm(ds, of.k, d.q, {scale_, pulled_});
    gemm(ds.transposed(), of.q, d.k, {scale_, add_keys});
    gemm(p.transposed(), dcontext, d.v, {1, add_keys});
    pulled_ = true;
  }

 private:
  const Dropout dropout_;
  const int64_t head_, width_, first_key_, first_query_;
  T* scratch_;
  const T scale_;
  bool pulled_ = false;

 public:
  const int64_t keys, queries;
  const Qkv<T> at;
};

// Calls body(block) for every block of queries, with room for `tiles` tiles.
template <class T, class Body>
void for_query_blocks(Threads threads, const Heads& heads, Matrix<T> qkv, int tiles, Body body) {
  constexpr int64_t step = QueryBlock<T>::kQueries;
  parallel_tasks(threads, heads.sequences.count * heads.number, [&](int64_t task) {
    const int64_t sequence = task / heads.number, length = heads.sequences.length(sequence);
    const std::unique_ptr<T[]> scratch(new T[tiles * std::min(step, length) * length]);
    for (int64_t skipped = 0; skipped < length; skipped += step)
      body(QueryBlock<T>(heads, qkv, sequence, task % heads.number, skipped, scratch.get()));
  });
}

template <class T>
void attention(Threads threads, Matrix<T> qkv, Heads heads, Matrix<T> context, Matrix<T> lse) {
  for_query_blocks(threads, heads, qkv, 1, [&](QueryBlock<T> b) {
    gemm(b.drop(b.probabilities(lse)), b.at.v, b.own(context));
  });
}

template <class T>
void attention_vjp(Threads threads, Matrix<T> qkv, Matrix<T> dcontext, Heads heads,
                   Matrix<T> dqkv) {
  for_query_blocks(threads, heads, qkv, 2, [&](QueryBlock<T> b) {
    const Matrix<T> p = b.probabilities(), ds = b.drop(b.outer(b.own(dcontext), b.at.v));
    for (int64_t row = 0; row < b.queries; ++row) b.through_softmax(p[row], ds[row]);
    b.pull_back(ds, b.at, b.drop(p), b.own(dcontext), b.split(dqkv));
  });
}

template <class T>
void attention_jvp(Threads threads, Matrix<T> qkv, Matrix<T> tqkv, Heads heads, Matrix<T> tcontext,
                   Matrix<T> tlse) {
  for_query_blocks(threads, heads, qkv, 2, [&](QueryBlock<T> b) {
    const Qkv<T> t = b.split(tqkv);
    const Matrix<T> p = b.probabilities();
    gemm(b.drop(b.probability_tangents(p, t, tlse)), b.at.v, b.own(tcontext));
    gemm(b.drop(p), t.v, b.own(tcontext), {1, true});
  });
}

template <class T>
void attention_vjp_tangent(Threads threads, Matrix<T> qkv, Matrix<T> dcontext, Matrix<T> tqkv,
                           Matrix<T> tdcontext, Heads heads, Matrix<T> tdqkv) {
  for_query_blocks(threads, heads, qkv, 4, [&](QueryBlock<T> b) {
    const Qkv<T> t = b.split(tqkv);
    const Matrix<T> dout = b.own(dcontext), tdout = b.own(tdcontext);
    const Matrix<T> p = b.probabilities(), tp = b.probability_tangents(p, t);
    // These two start as dp and tdp.
    const Matrix<T> ds = b.drop(b.outer(dout, b.at.v));
    const Matrix<T> tds = b.drop(b.outer_tangent(dout, b.at.v, tdout, t.v));
    for (int64_t row = 0; row < b.queries; ++row) {
      const T *dp = ds[row], *tdp = tds[row];
      const T mean = dot(p[row], dp, b.keys);
      const T tmean = dot(tp[row], dp, b.keys) + dot(p[row], tdp, b.keys);
      for_each<T>(b.keys, [&](auto i) {
        i.store(tds[row], math::softmax_vjp_tangent(i.load(p[row]), i.load(dp), mean,
                                                    i.load(tp[row]), i.load(tdp), tmean));
        i.store(ds[row], math::softmax_vjp(i.load(p[row]), i.load(dp), mean));
      });
    }
    b.pull_back(tds, b.at, b.drop(tp), dout, b.split(tdqkv));
    b.pull_back(ds, t, b.drop(p), tdout, b.split(tdqkv));
  });
}

}  // namespace imkern::cpu
