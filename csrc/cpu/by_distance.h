// Adding the terms of relative positions to a block of scores, a vector at a time.
//
// Where the bucket rises by at most one with the distance, the buckets of a vector's pairs lie
// within one vector of a table's row. So a gather is one load and a permutation.
#pragma once

#include <vector>

#include "cpu/attention.h"

namespace imkern::cpu {

struct BucketRange {
  int64_t first, last;
};

// For one head of one sequence. Scores have room for whole vectors in both directions, and a
// table's rows a vector to spare.
class ByDistance {
  static constexpr int kFloats = kLanes<float>;

 public:
  // `farthest` bounds the distances of the pairs in that room.
  ByDistance(const Relative<float>& relative, int64_t start, int64_t length, int64_t farthest,
             int64_t head)
      : relative_(relative), length_(length), farthest_(farthest), head_(head) {
    if (!relative.buckets.data) return;
    places_ = relative.places + start;
    for (int64_t i = 1; i < length; ++i) has_holes_ |= distance(i, 0) != i;
    rising_.resize(2 * farthest + 1);
    for (int64_t d = -farthest; d <= farthest; ++d) {
      rising_[farthest + d] = relative.bucket(std::clamp(d, 1 - length, length - 1));
      is_gradual_ &= d == -farthest || uint32_t(at(d) - at(d - 1)) <= 1;
    }
    is_gradual_ &= !has_holes_;
    falling_.assign(rising_.rbegin(), rising_.rend());
    biases_.resize(relative.bias.data ? falling_.size() : 0);
    for (size_t i = 0; i < biases_.size(); ++i) biases_[i] = bias(falling_[i]);
  }

  // It holds the buckets of the pairs whose rows are from `least` to `most` apart.
  BucketRange range(int64_t least, int64_t most) const {
    if (is_gradual_) return {at(least), at(most)};
    const Matrix<int64_t> all = relative_.buckets;
    const auto [first, last] = std::minmax_element(all.data, all.data + all.cols);
    return {*first, *last};
  }

  // In all three, row i of `scores` is query `first + i`. Row i of this table is that query's too.
  void add_by_query(Matrix<float> table, int64_t first, Matrix<float> scores) const {
    if (!is_gradual_)
      return add_each(first, scores, [&](int64_t i, int64_t, int32_t b) { return table[i][b]; });
    for (int64_t i = 0; i < scores.rows; ++i)
      for (int64_t j = 0; j < length_; j += kFloats) {
        const int32_t* const buckets = &falling_[farthest_ - first - i + j];
        const Vec<float> term = gathered(table[i], buckets, buckets[kFloats - 1]);
        Whole{j}.store(scores[i], Whole{j}.load(scores[i]) + term);
      }
  }

  // The table has a row for each key, so a square of terms is gathered by keys and transposed.
  void add_by_key(Matrix<float> table, int64_t first, Matrix<float> scores) const {
    if (!is_gradual_)
      return add_each(first, scores, [&](int64_t, int64_t j, int32_t b) { return table[j][b]; });
    for (int64_t j = 0; j < length_; j += kFloats)
      for (int64_t i = 0; i < scores.rows; i += kFloats) {
        Vec<float> square[kFloats];
#pragma GCC unroll 16
        for (int t = 0; t < kFloats; ++t) {
          const int64_t key = std::min(j + t, length_ - 1);
          const int32_t* const buckets = &rising_[farthest_ + first + i - key];
          square[t] = gathered(table[key], buckets, buckets[0]);
        }
        transpose_square<float>(square);
#pragma GCC unroll 16
        for (int t = 0; t < kFloats; ++t)
          Whole{j}.store(scores[i + t], Whole{j}.load(scores[i + t]) + square[t]);
      }
  }

  // The scores are not scaled yet, so the bias is divided by their scale.
  void add_bias(int64_t first, Matrix<float> scores) const {
    if (has_holes_)
      return add_each(first, scores, [&](int64_t, int64_t, int32_t b) { return bias(b); });
    for (int64_t i = 0; i < scores.rows; ++i)
      for_each<float>(length_, [&](auto j) {
        j.store(scores[i], j.load(scores[i]) + j.load(&biases_[farthest_ - first - i]));
      });
  }

 private:
  int32_t at(int64_t distance) const { return rising_[farthest_ + distance]; }
  float bias(int32_t bucket) const { return relative_.bias[bucket][head_] / relative_.scale; }
  int64_t distance(int64_t query, int64_t key) const {
    return uint64_t(places_[query]) - uint64_t(places_[key]);
  }

  static IMKERN_INLINE Vec<float> gathered(const float* row, const int32_t* buckets,
                                           int32_t least) {
#if defined(__clang__)  // which permutes by constants alone
    Vec<float> v;
    for (int lane = 0; lane < kFloats; ++lane) v[lane] = row[buckets[lane]];
    return v;
#else
    return __builtin_shuffle(Whole{least}.load(row), Whole{0}.load(buckets) - least);
#endif
  }

  template <class Term>
  void add_each(int64_t first, Matrix<float> scores, Term term) const {
    for (int64_t i = 0; i < scores.rows; ++i)
      for (int64_t j = 0; j < length_; ++j)
        scores[i][j] += term(i, j, relative_.bucket(distance(first + i, j)));
  }

  const Relative<float>& relative_;
  const int64_t length_, farthest_, head_;
  const int64_t* places_ = nullptr;
  bool has_holes_ = false, is_gradual_ = true;
  std::vector<int32_t> rising_, falling_;  // the buckets by distance, in both orders
  std::vector<float> biases_;              // in the second order
};

}  // namespace imkern::cpu
