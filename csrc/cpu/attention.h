// context = dropout(p) v, with p = softmax(s) and s = q kᵀ / √width, in its four forms. Relative
// positions change the scale, and add terms to s.
//
// A task takes some heads of sequences, each a block of queries at a time against the keys within
// its reach. So scratch memory grows linearly with length, and no two tasks write the same element.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>

#include "cpu/dropout.h"
#include "cpu/gemm.h"
#include "cpu/relative.h"
#include "cpu/special.h"
#include "cpu/words.h"
#include "math/softmax.h"

namespace imkern::cpu {

// A `gemm` that rounds both sides to bf16. bind_packed.cpp names one for each kind of instruction.
using RoundingProduct = void (*)(Matrix<float>, Matrix<float>, Matrix<float>, Epilogue<float>);
inline std::map<std::string, RoundingProduct>& rounding_products() {
  static std::map<std::string, RoundingProduct> products;
  return products;
}

struct Heads {
  Sequences sequences;
  int64_t number;
  Dropout dropout;
  const int64_t* places;  // null if every query sees its whole sequence
  int64_t radius;
  RoundingProduct rounding = nullptr;

  // How many rows away a key can be. Holes only bring keys nearer in rows than in places.
  int64_t reach(int64_t length) const { return places ? std::min(radius, length) : length; }
  // Queries in a block. Each block packs the keys again, so there are as few as L2 allows. With a
  // window, fewer queries leave less of a tile outside it.
  int64_t block(int64_t length) const {
    const int64_t most = places ? 48 : length <= 256 ? 128 : 96;
    return length <= most ? most : ceil_div(length, ceil_div(length, most));
  }

  // The keys of a sequence that its query sees. They include its own, whatever `places` holds.
  std::pair<int64_t, int64_t> visible(int64_t start, int64_t length, int64_t query) const {
    if (!places) return {0, length};
    const auto near = [&](int64_t earlier, int64_t later) {
      return uint64_t(places[start + later]) - uint64_t(places[start + earlier]) <=
             uint64_t(radius);
    };
    int64_t first = std::max<int64_t>(0, query - reach(length));
    int64_t last = std::min(length - 1, query + reach(length));
    while (!near(first, query)) ++first;
    while (!near(query, last)) --last;
    return {first, last + 1};
  }
};

template <class T>
struct Qkv {
  Matrix<T> q, k, v;
};

// Whole cache lines, which are odd in number so that a walk downwards meets every set of a cache.
template <class T>
int64_t tile_stride(int64_t keys) {
  constexpr int64_t kEach = 64 / sizeof(T);
  return (ceil_div(keys, kEach) | 1) * kEach;
}

// One head's part of one sequence, in each matrix that a call reads or writes. Its rows lie pages
// apart, where the processor does not foresee them, so the head before it asks for them.
template <class T>
struct HeadAhead {
  std::initializer_list<Matrix<T>> matrices;
  int64_t start, length, col, width, hidden;

  void fetch(int64_t row) const {
    if (row >= length) return;
    for (const Matrix<T>& m : matrices)
      for (int64_t part = col; part < m.cols; part += hidden)
        for (int64_t at = 0; at < width; at += 64 / sizeof(T))
          prefetch_line(m[start + row] + part + at);
  }
};

template <class T>
class QueryBlock {
 public:
  QueryBlock(const Heads& heads, Matrix<T> qkv, int64_t sequence, int64_t head, int64_t skipped,
             T scale, PositionTerms<T>* terms, const HeadAhead<T>& ahead, T* scratch)
      : heads_(heads),
        ahead_(ahead),
        head_(head),
        width_(qkv.cols / 3 / heads.number),
        start_(heads.sequences.offsets[sequence]),
        length_(heads.sequences.length(sequence)),
        reach_(heads.reach(length_)),
        first_query_(start_ + skipped),
        first_key_(std::max(start_, first_query_ - reach_)),
        scratch_(scratch),
        scale_(scale),
        terms_(terms),
        queries(std::min(heads.block(length_), length_ - skipped)),
        keys(std::min(start_ + length_, first_query_ + queries + reach_) - first_key_),
        at(split(qkv)) {}

  // This block's part of a [tokens, hidden] matrix.
  Matrix<T> own(Matrix<T> all) const {
    return all.block(first_query_, head_ * width_, queries, width_);
  }

  // This block's queries, and the keys and values within reach, of a [tokens, 3 hidden] matrix.
  Qkv<T> split(Matrix<T> qkv) const {
    const int64_t hidden = qkv.cols / 3, col = head_ * width_;
    return {own(qkv), qkv.block(first_key_, hidden + col, keys, width_),
            qkv.block(first_key_, 2 * hidden + col, keys, width_)};
  }

  // A query's element of a [tokens, heads] matrix.
  T& scalar(Matrix<T> all, int64_t row) const { return all[first_query_ + row][head_]; }

  // In a short text, rounding and packing both sides would cost more than it saves.
  void multiply(Matrix<T> a, Matrix<T> b, Matrix<T> c, Epilogue<T> epilogue = {}) const {
    if constexpr (std::is_same_v<T, float>)
      if (heads_.rounding && length_ >= 64) return heads_.rounding(a, b, c, epilogue);
    gemm(a, b, c, epilogue);
  }

  // The methods that return a matrix take a fresh [queries, keys] tile from the scratch.

  Matrix<T> outer(Matrix<T> a, Matrix<T> b, T scale = 1) {
    const Matrix<T> tile{scratch_, queries, keys, tile_stride<T>(keys)};
    scratch_ += queries * tile.row_stride;
    multiply(a, b.transposed(), tile, {scale});
    return tile;
  }

  // The tangent of outer(a, b).
  Matrix<T> outer_tangent(Matrix<T> a, Matrix<T> b, Matrix<T> ta, Matrix<T> tb, T scale = 1) {
    const Matrix<T> tile = outer(ta, b, scale);
    multiply(a, tb.transposed(), tile, {scale, true});
    return tile;
  }

  // p. With whole rows at hand it is normalised afresh, which rounds less than exp(s - lse).
  Matrix<T> probabilities(Matrix<T> lse = {}) {
    const Matrix<T> p = outer(at.q, at.k, scale_);
    if (terms_) terms_->add(p, first_query_ - start_, at.q, at.k, kValues);
    for (int64_t row = 0; row < queries; ++row) {
      const auto [from, to] = heads_.visible(start_, length_, first_query_ - start_ + row);
      const int64_t first = start_ + from - first_key_, last = start_ + to - first_key_;
      T* const s = p[row] + first;
      const T top = largest(s, last - first);
      const T total = sum<T>(last - first, [&](auto i) {
        const Vec<T> e = exp(i.pad(i.load(s), top) - top);
        i.store(s, e);
        return e;
      });
      for_each<T>(last - first, [&](auto i) { i.store(s, i.load(s) * (1 / total)); });
      std::fill(p[row], s, T(0));
      std::fill(p[row] + last, p[row] + keys, T(0));
      ahead_.fetch(first_query_ - start_ + row);
      if (lse.data) scalar(lse, row) = top + std::log(total);
    }
    return p;
  }

  Matrix<T> probability_tangents(Matrix<T> p, const Qkv<T>& t, Matrix<T> tlse = {}) {
    const Matrix<T> tp = outer_tangent(at.q, at.k, t.q, t.k, scale_);
    if (terms_) terms_->add(tp, first_query_ - start_, t.q, t.k, kTangents);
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
    for (int64_t row = 0; heads_.dropout.threshold && row < queries; ++row) {
      const RowMask<T> mask = row_mask<T>(heads_.dropout, first_query_ + row, head_);
      for_each<T>(keys, [&](auto i) {
        i.store(tile[row], mask(first_key_ - start_ + i.at, i.load(tile[row])));
      });
    }
    return tile;
  }

  // d.q = ds of.k, d.k += dsᵀ of.q and d.v += pᵀ dcontext, the first two scaled like s.
  // The values come first: they overwrite d.q, and in the first block d.k and d.v too.
  void pull_back(Matrix<T> ds, const Qkv<T>& of, Form form, Matrix<T> p, Matrix<T> dcontext,
                 const Qkv<T>& d) {
    const bool add_keys = form == kTangents || first_query_ > start_;
    for (int64_t key = keys; !add_keys && key < length_; ++key)  // later blocks add to these
      for (const Matrix<T>& part : {d.k, d.v}) std::fill_n(part[key], width_, T(0));
    multiply(ds, of.k, d.q, {scale_, form == kTangents});
    multiply(ds.transposed(), of.q, d.k, {scale_, add_keys});
    multiply(p.transposed(), dcontext, d.v, {1, add_keys});
    if (terms_) terms_->pull_back(ds, first_query_ - start_, of.q, of.k, d.q, d.k, form);
  }

 private:
  const Heads& heads_;
  const HeadAhead<T>& ahead_;
  const int64_t head_, width_, start_, length_, reach_, first_query_, first_key_;
  T* scratch_;
  const T scale_;
  PositionTerms<T>* const terms_;  // null without relative positions

 public:
  const int64_t queries, keys;
  const Qkv<T> at;
};

// Calls body(block) for every block of queries, with room for `tiles` tiles. `matrices` are qkv and
// then the others that it reads or writes.
template <class T, class Body>
void for_query_blocks(Threads threads, const Heads& heads, const Relative<T>& relative,
                      std::initializer_list<Matrix<T>> matrices, int tiles, Body body) {
  constexpr int64_t kLongestAhead = 256;  // two longer heads would not fit in L2
  const Matrix<T> qkv = *matrices.begin();
  const Sequences sequences = heads.sequences;
  const int64_t hidden = qkv.cols / 3, width = hidden / heads.number;
  const int64_t pairs = sequences.count * heads.number;
  if (pairs == 0) return;
  const bool is_relative = relative.buckets.data;
  const T scale = is_relative ? relative.scale : 1 / std::sqrt(T(width));
  // All sequences add to a head's part of a table's gradient, so one task then takes them in order.
  const bool by_head = relative.into.any();
  const int64_t each =
      by_head ? sequences.count : std::clamp<int64_t>(pairs / (8 * threads.count), 1, heads.number);
  const auto sequence_and_head = [&](int64_t pair) {
    return by_head ? std::pair{pair % each, pair / each}
                   : std::pair{pair / heads.number, pair % heads.number};
  };
  parallel_tasks(threads, ceil_div(pairs, each), [&](int64_t task) {
    for (int64_t pair = task * each, end = std::min(pairs, pair + each); pair < end; ++pair) {
      const auto [sequence, head] = sequence_and_head(pair);
      const int64_t length = sequences.length(sequence), step = heads.block(length);
      if (length == 0) continue;
      HeadAhead<T> ahead{matrices, 0, 0, 0, width, hidden};
      if (const auto [next, its_head] = sequence_and_head(pair + 1);
          pair + 1 < end && length <= kLongestAhead) {
        ahead.start = sequences.offsets[next], ahead.length = sequences.length(next);
        ahead.col = its_head * width;
      }
      const int64_t keys = std::min(length, step + 2 * heads.reach(length));
      const int64_t bytes = tiles * step * tile_stride<T>(keys) * sizeof(T);
      T* const room = reinterpret_cast<T*>(scratch<QueryBlock<T>>(bytes / sizeof(float)));
      std::optional<PositionTerms<T>> terms;
      if (is_relative) terms.emplace(relative, sequences.offsets[sequence], length, head);
      for (int64_t skipped = 0; skipped < length; skipped += step)
        body(QueryBlock<T>(heads, qkv, sequence, head, skipped, scale, terms ? &*terms : nullptr,
                           ahead, room));
    }
  });
}

template <class T>
void attention(Threads threads, Matrix<T> qkv, Heads heads, Matrix<T> context, Matrix<T> lse,
               Relative<T> relative = {}) {
  for_query_blocks(threads, heads, relative, {qkv, context}, 1, [&](QueryBlock<T> b) {
    b.multiply(b.drop(b.probabilities(lse)), b.at.v, b.own(context));
  });
}

template <class T>
void attention_vjp(Threads threads, Matrix<T> qkv, Matrix<T> dcontext, Heads heads,
                   Matrix<T> dqkv, Relative<T> relative = {}) {
  for_query_blocks(threads, heads, relative, {qkv, dcontext, dqkv}, 2, [&](QueryBlock<T> b) {
    const Matrix<T> p = b.probabilities(), ds = b.drop(b.outer(b.own(dcontext), b.at.v));
    for (int64_t row = 0; row < b.queries; ++row) b.through_softmax(p[row], ds[row]);
    b.pull_back(ds, b.at, kValues, b.drop(p), b.own(dcontext), b.split(dqkv));
  });
}

template <class T>
void attention_jvp(Threads threads, Matrix<T> qkv, Matrix<T> tqkv, Heads heads, Matrix<T> tcontext,
                   Matrix<T> tlse, Relative<T> relative) {
  for_query_blocks(threads, heads, relative, {qkv, tqkv, tcontext}, 2, [&](QueryBlock<T> b) {
    const Qkv<T> t = b.split(tqkv);
    const Matrix<T> p = b.probabilities();
    b.multiply(b.drop(b.probability_tangents(p, t, tlse)), b.at.v, b.own(tcontext));
    b.multiply(b.drop(p), t.v, b.own(tcontext), {1, true});
  });
}

template <class T>
void attention_vjp_tangent(Threads threads, Matrix<T> qkv, Matrix<T> dcontext, Matrix<T> tqkv,
                           Matrix<T> tdcontext, Heads heads, Matrix<T> tdqkv,
                           Relative<T> relative) {
  const auto matrices = {qkv, tqkv, dcontext, tdcontext, tdqkv};
  for_query_blocks(threads, heads, relative, matrices, 4, [&](QueryBlock<T> b) {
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
    b.pull_back(tds, b.at, kValues, b.drop(tp), dout, b.split(tdqkv));
    b.pull_back(ds, t, kTangents, b.drop(p), tdout, b.split(tdqkv));
  });
}

}  // namespace imkern::cpu
