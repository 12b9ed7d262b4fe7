// What the distance from key to query adds to a score: see `Relative` in contract.py.
//
// Each position term is one product with the vectors of the buckets in reach, and a gather from its
// result. Its VJP sums the scores' cotangents by bucket, and takes that product's transposes. No
// square matrix is stored, so scratch memory grows linearly with length.
#pragma once

#include <vector>

#include "cpu/gemm.h"

namespace imkern::cpu {

// One without data is not wanted.
template <class T>
struct TableGradients {
  Matrix<T> bias, keys, queries;
  T scale;

  bool any() const { return bias.data || keys.data || queries.data; }
};

// A table without data adds nothing. Without buckets, the scale is the usual one too.
template <class T>
struct Relative {
  T scale;
  Matrix<int64_t> buckets;  // one row, by distance
  Matrix<T> bias, keys, queries;
  const int64_t* places;
  TableGradients<T> into = {};

  int32_t bucket(int64_t distance) const {
    const int64_t radius = buckets.cols / 2;
    return buckets.data[std::clamp(distance, -radius, radius) + radius];
  }

  // `per_bucket` is the number of columns that a bucket takes in `keys` and `queries`.
  bool is_sound(int64_t per_bucket = 1) const {
    if (buckets.cols % 2 == 0) return false;
    const auto [least, most] = std::minmax_element(buckets.data, buckets.data + buckets.cols);
    const auto holds = [&, most = *most](Matrix<T> m) {
      return !m.data || most < m.cols / per_bucket;
    };
    return *least >= 0 && *most < INT32_MAX && (!bias.data || *most < bias.rows) && holds(keys) &&
           holds(queries);
  }
};

// The buckets of one sequence's pairs of tokens.
template <class T>
class PairBuckets {
 public:
  struct Range {
    int32_t first, count;
  };

  PairBuckets(const Relative<T>& relative, int64_t start, int64_t length)
      : relative_(relative), places_(relative.places + start), length_(length) {
    for (int64_t i = 1; i < length; ++i) has_holes_ |= distance(i, 0) != i;
    buckets_.resize(has_holes_ ? length : 2 * length - 1);
    for (int64_t i = 0; !has_holes_ && i < 2 * length - 1; ++i)
      buckets_[i] = relative.bucket(length - 1 - i);
  }

  // One for each key. Without holes, every query's are a part of one list.
  const int32_t* of(int64_t query) {
    if (!has_holes_) return &buckets_[length_ - 1 - query];
    for (int64_t key = 0; key < length_; ++key)
      buckets_[key] = relative_.bucket(distance(query, key));
    return buckets_.data();
  }

  // It holds those of `count` queries from `query` on.
  Range range(int64_t query, int64_t count) const {
    const Matrix<int64_t> all = relative_.buckets;
    if (has_holes_) return range_of(all.data, all.cols);
    return range_of(&buckets_[length_ - query - count], length_ + count - 1);
  }

 private:
  template <class Bucket>
  static Range range_of(const Bucket* buckets, int64_t count) {
    const auto [least, most] = std::minmax_element(buckets, buckets + count);
    return {int32_t(*least), int32_t(*most - *least + 1)};
  }
  int64_t distance(int64_t query, int64_t key) const {
    return uint64_t(places_[query]) - uint64_t(places_[key]);
  }

  const Relative<T>& relative_;
  const int64_t *const places_, length_;
  bool has_holes_ = false;
  std::vector<int32_t> buckets_;
};

// For each query or key, a number for each bucket of a range.
template <class T>
class ByBucket {
 public:
  using Range = typename PairBuckets<T>::Range;

  void resize(int64_t rows, Range range) {
    const int64_t stride = (ceil_div(range.count, 16) | 1) * 16;  // odd in lines, to walk downwards
    if (int64_t(room_.size()) < rows * stride) room_.resize(rows * stride);
    values = {room_.data(), rows, range.count, stride}, first_ = range.first;
  }
  void zero(int64_t rows, Range range) {
    resize(rows, range);
    std::fill_n(values.data, rows * values.row_stride, T(0));
  }

  // One head's vectors in a [hidden, buckets] table, for this range.
  Matrix<T> part(Matrix<T> table, int64_t head, int64_t width) const {
    return table.block(head * width, first_, width, values.cols);
  }

  // Both call body(key, element) for each pair of one query. The rows are queries, or keys.
  template <class Body>
  IMKERN_INLINE void of_query(int64_t row, const int32_t* bucket, int64_t keys, Body body) const {
    T* const own = values[row];
    for (int64_t j = 0, first = first_; j < keys; ++j) body(j, own[bucket[j] - first]);
  }
  template <class Body>
  IMKERN_INLINE void of_keys(const int32_t* bucket, Body body) const {
    const Matrix<T> all = values;
    for (int64_t j = 0, first = first_; j < all.rows; ++j) body(j, all[j][bucket[j] - first]);
  }

  Matrix<T> values = {};

 private:
  std::vector<T> room_;
  int64_t first_ = 0;
};

// Whether queries and keys are the values, or their tangents. A table has no tangent.
enum Form { kValues, kTangents };

// The terms of one head of one sequence. Its blocks of queries must come in their order. In all
// methods, row i of the scores and of q is query `first + i`, and k has all keys.
template <class T>
class PositionTerms {
 public:
  PositionTerms(const Relative<T>& relative, int64_t start, int64_t length, int64_t head)
      : relative_(relative), pairs_(relative, start, length), head_(head) {}

  void add(Matrix<T> s, int64_t first, Matrix<T> q, Matrix<T> k, Form form) {
    ByBucket<T>& of_keys = of_keys_[form];
    if (relative_.keys.data) multiply(q, relative_.keys, pairs_.range(first, q.rows), of_queries_);
    if (relative_.queries.data && first == 0)
      multiply(k, relative_.queries, pairs_.range(0, k.rows), of_keys);
    for (int64_t row = 0; row < s.rows; ++row) {
      const int32_t* const bucket = pairs_.of(first + row);
      const auto add = [scores = s[row]](int64_t j, T term) { scores[j] += term; };
      if (relative_.keys.data) of_queries_.of_query(row, bucket, s.cols, add);
      if (relative_.queries.data) of_keys.of_keys(bucket, add);
      if (const Matrix<T> bias = relative_.bias; bias.data && form == kValues)
        for (int64_t j = 0; j < s.cols; ++j) add(j, bias[bucket[j]][head_]);
    }
  }

  // Adds to dq, dk and the tables' gradients. dk is complete only after the last block.
  void pull_back(Matrix<T> ds, int64_t first, Matrix<T> q, Matrix<T> k, Matrix<T> dq, Matrix<T> dk,
                 Form form) {
    const TableGradients<T>& into = relative_.into;
    const bool bias = form == kValues && into.bias.data;
    const bool keys = (form == kValues ? relative_.keys : into.keys).data;
    const bool queries = (form == kValues ? relative_.queries : into.queries).data;
    ByBucket<T>& dof_queries = of_queries_;
    ByBucket<T>& dof_keys = dof_keys_[form];
    if (!(keys || queries || bias)) return;
    const auto range = pairs_.range(first, q.rows);
    if (keys || bias) dof_queries.zero(q.rows, range);
    if (queries && first == 0) dof_keys.zero(k.rows, pairs_.range(0, k.rows));
    for (int64_t row = 0; row < ds.rows; ++row) {
      const int32_t* const bucket = pairs_.of(first + row);
      const auto add = [dscores = ds[row]](int64_t j, T& total) { total += dscores[j]; };
      if (keys || bias) dof_queries.of_query(row, bucket, ds.cols, add);
      if (queries) dof_keys.of_keys(bucket, add);
    }
    for (int64_t b = 0; bias && b < range.count; ++b) {
      double total = 0;
      for (int64_t row = 0; row < ds.rows; ++row) total += dof_queries.values[row][b];
      into.bias[range.first + b][head_] += into.scale * total;
    }
    if (keys) multiply_vjp(dof_queries, q, relative_.keys, dq, into.keys, form);
    if (queries && first + q.rows == k.rows)
      multiply_vjp(dof_keys, k, relative_.queries, dk, into.queries, form);
  }

 private:
  void multiply(Matrix<T> x, Matrix<T> table, typename ByBucket<T>::Range range, ByBucket<T>& y) {
    y.resize(x.rows, range);
    gemm(x, y.part(table, head_, x.cols), y.values, {relative_.scale});
  }

  void multiply_vjp(const ByBucket<T>& dy, Matrix<T> x, Matrix<T> table, Matrix<T> dx,
                    Matrix<T> dtable, Form form) const {
    if (form == kValues)
      gemm(dy.values, dy.part(table, head_, x.cols).transposed(), dx, {relative_.scale, true});
    if (dtable.data)
      gemm(x.transposed(), dy.values, dy.part(dtable, head_, x.cols),
           {relative_.scale * relative_.into.scale, true});
  }

  const Relative<T>& relative_;
  PairBuckets<T> pairs_;
  const int64_t head_;
  ByBucket<T> of_queries_;                // room for one call
  ByBucket<T> of_keys_[2], dof_keys_[2];  // by Form. They serve all blocks
};

}  // namespace imkern::cpu
