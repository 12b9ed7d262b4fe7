// Attention for a frozen model, on the tiles of the packed products, in fp32, bf16 or int16.
//
// A task packs one head's keys and values once, and then takes a block of queries at a time
// against the keys within its reach. Scores, softmax and sums are fp32 whatever the tile, and
// scratch memory grows linearly with length.
//
// In int16, a head of one text has one unit for its queries, one for its keys and one for its
// values, and nothing is rotated. No sum can leave 32 bits: queries and keys have norms below 2¹⁵,
// values lie below 2¹³, and a query's probabilities add up to at most 2¹⁸.
#pragma once

#include <limits>

#include "cpu/by_distance.h"
#include "cpu/packed.h"

namespace imkern::cpu {

// `keys` and `queries` of a Relative are packed here: a row for each head, with the panels of a
// weight that has an output for each bucket.
template <class Tile>
class PackedHead {
  using Sum = typename Tile::Sum;
  static constexpr bool kIntegers = std::is_integral_v<Sum>;
  static_assert(Tile::kParts == 1 && Tile::kTerms <= 2 && !Tile::kWinograd);
  static constexpr int kWidth = Tile::kWidth, kTerms = Tile::kTerms, kFloats = kLanes<float>;

 public:
  static constexpr int64_t kQueries = Tile::kRows == 6 ? 48 : 64;  // whole tiles and vectors

  static int64_t words(int64_t terms) {
    return round_up(ceil_div(terms, kTerms), kIntegers ? 1 : Tile::kStep);
  }

  PackedHead(Activations qkv, const Heads& heads, const Relative<float>& relative, int64_t sequence,
             int64_t head)
      : heads_(heads),
        relative_(relative),
        head_(head),
        width_(qkv.cols / 3 / heads.number),
        start_(heads.sequences.offsets[sequence]),
        length_(heads.sequences.length(sequence)),
        padded_(round_up(length_, kBlockColumns)),
        scale_(relative.buckets.data ? relative.scale : 1 / std::sqrt(float(width_))),
        qkv_(qkv),
        by_distance_(relative, start_, length_, padded_ + kQueries, head) {
    const int64_t terms = round_up(words(width_), kLine), buckets = bucket_columns();
    take(q_, kQueries, terms), take(k_, padded_, terms);
    take(keys_, padded_ / kWidth, words(width_) * kWidth);
    take(values_, ceil_div(width_, kWidth), words(padded_) * kWidth);
    take(scores_, kQueries, padded_), take(p_, kTerms > 1 ? kQueries : 0, words(padded_));
    take(sums_, kQueries, round_up(width_, kWidth));
    take(of_queries_, relative.keys.data ? kQueries : 0, buckets);
    take(of_keys_, relative.queries.data ? round_up(length_, kLine) : 0, buckets);
    place_scratch();
    if constexpr (kIntegers) choose_units();
    pack_keys(), pack_values();
    for (int64_t key = 0; relative.queries.data && key < length_; key += kQueries) {
      const int64_t count = std::min(kQueries, length_ - key);
      multiply_by_buckets(k_.block(key, 0, count, 0), relative.queries,
                          by_distance_.range(1 - key - count, length_ - 1 - key),
                          of_keys_.block(key, 0, count, 0));
    }
  }

  // For the block of queries that starts at `first`.
  void attend(int64_t first, const Activations& context) {
    const int64_t count = std::min(kQueries, length_ - first), reach = heads_.reach(length_);
    const int64_t begin = std::max<int64_t>(0, first - reach) / kBlockColumns * kBlockColumns;
    const int64_t keys = std::min(length_, first + count + reach) - begin;
    const Matrix<float> q = q_.block(0, 0, count, 0), p = kTerms > 1 ? p_ : scores_;
    to_words(0, first, q);
    multiply(q, keys_.block(begin / kWidth, 0, 0, 0), words(width_), keys, scores_,
             units_[0] * units_[1]);
    if (relative_.buckets.data) add_distances(first, q);
    // Each loop takes all the rows, so that the processor can start one while another ends.
    float tops[kQueries], totals[kQueries];
    const int64_t all = round_up(words(keys) * kTerms, kTerms * kFloats);
    for (int64_t i = 0; i < count; ++i) {
      const auto [from, to] = heads_.visible(start_, length_, first + i);
      tops[i] = largest_visible(scores_[i], from - begin, to - begin, all);
    }
    for (int64_t i = 0; i < count; ++i) {
      prefetch_next_head(first + i, context);
      totals[i] = exponentials(scores_[i], tops[i], all, p[i]);
    }
    if constexpr (kIntegers)
      for (int64_t i = 0; i < count; ++i) totals[i] = to_levels(scores_[i], totals[i], all, p[i]);
    multiply(p.block(0, 0, count, 0), values_.block(0, begin / kTerms * kWidth, 0, 0), words(keys),
             width_, sums_, units_[2]);
    context.visit([&](auto row_at) {
      for (int64_t i = 0; i < count; ++i) {
        const auto row = row_at(start_ + first + i, head_ * width_);
        const float *const sums = sums_[i], factor = 1 / totals[i];
        for_each<float>(width_, [=](auto at) { row.store(at, at.load(sums) * factor); });
      }
    });
  }

 private:
  // Rows are an odd number of cache lines, so that a walk downwards meets every set of a cache.
  // There is always a line to spare after a row's end.
  void take(Matrix<float>& m, int64_t rows, int64_t cols) {
    m = {nullptr, rows, cols, ((ceil_div(cols, kLine) + 1) | 1) * kLine};
    matrices_[taken_++] = &m;
  }
  void place_scratch() {
    size_t size = 0;
    for (const Matrix<float>* m : matrices_) size += m->rows * m->row_stride;
    float* next = scratch<PackedHead>(size);
    for (Matrix<float>* m : matrices_) m->data = next, next += m->rows * m->row_stride;
  }

  // Where this head starts in q, k or v.
  int64_t column(int part) const { return part * (qkv_.cols / 3) + head_ * width_; }

  // That is likely this thread's next task. Its rows are too short for the processor to foresee.
  IMKERN_INLINE void prefetch_next_head(int64_t row, const Activations& context) const {
    if (head_ + 1 == heads_.number) return;
    const int64_t hidden = context.cols, next = column(0) + width_;
    const WordRow from = qkv_.words[start_ + row], to = context.words[start_ + row];
    const int64_t in = qkv_.is_bf16 ? 2 : 4, out = context.is_bf16 ? 2 : 4;  // bytes of a value
    for (int64_t byte = next * in; byte < (next + width_) * in; byte += 64)
#pragma GCC unroll 3
      for (int part = 0; part < 3; ++part) prefetch_line(from.at(byte + part * hidden * in));
    for (int64_t byte = next * out; byte < (next + width_) * out; byte += 64)
      claim_line(to.at(byte));
  }

  // The largest sum of squares in each lane bounds every row's norm, with no fold for each row.
  void choose_units() {
    Peak squares[2], values;
    qkv_.visit([&](auto row_at) {
      for (int64_t row = start_; row < start_ + length_; ++row) {
        const auto q = row_at(row, column(0)), k = row_at(row, column(1)),
                   v = row_at(row, column(2));
        Vec<float> of_q{}, of_k{};
        for_each<float>(width_, [&](auto i) {
          of_q += q.load(i) * q.load(i), of_k += k.load(i) * k.load(i), values.add(v.load(i));
        });
        squares[0].add(of_q), squares[1].add(of_k);
      }
    });
    for (int part : {0, 1})
      units_[part] =
          std::sqrt(fold_lanes<float>(squares[part].lanes(), [](auto a, auto b) { return a + b; }) +
                    1e-28f) /
          32700;
    units_[2] = (values.value() + 1e-30f) / 8191;
  }

  // Rows of q or k, from `first` on.
  void to_words(int part, int64_t first, Matrix<float> out) const {
    const int64_t col = column(part), used = width_ / kTerms;
    qkv_.visit([&](auto row_at) {
      for (int64_t i = 0; i < out.rows; ++i) {
        if (used < words(width_)) std::fill(out[i] + used, out[i] + words(width_), 0.f);
        const auto row = row_at(start_ + first + i, col);
        char* const to = reinterpret_cast<char*>(out[i]);
        if constexpr (kIntegers)
          for_each<float>(width_, [=, inverse = 1 / units_[part]](auto at) {
            store_narrowed<int16_t>(to + 2 * at.at, nearest_integers(row.load(at) * inverse));
          });
        else Tile::convert(row, width_, {to, 1});
      }
    });
  }

  void pack_keys() {
    to_words(1, 0, k_.block(0, 0, length_, 0));
    const int64_t used = round_up(length_, Tile::kColumnStep);
    for (int64_t key = length_; key < used; ++key) std::fill_n(k_[key], k_.cols, 0.f);
    for (int64_t key = 0; key < used; key += kWidth)
      copy_transposed(k_.block(key, 0, std::min<int64_t>(kWidth, used - key), words(width_)),
                      {keys_[key / kWidth], words(width_), kWidth, kWidth});
  }

  // A word holds one element of each of kTerms neighbouring keys' values.
  void pack_values() {
    const int64_t first = column(2), width = width_, length = length_;
    const Matrix<float> panels = values_;
    const float inverse = 1 / units_[2];
    qkv_.visit([&](auto row_at) {
      for (int64_t word = 0; word < words(length); ++word)
        for (int64_t col = 0; col < round_up(width, Tile::kColumnStep); col += kFloats) {
          const auto of = [&](int64_t key) __attribute__((always_inline)) {
            if (key >= length || col >= width) return Vec<float>{};
            const auto row = row_at(start_ + key, first);
            return col + kFloats <= width ? row.load(Whole{col})
                                          : row.load(Tail{col, int(width - col)});
          };
          Vec<float> v = of(word * kTerms);
          if constexpr (kIntegers) v = paired_integers(v * inverse, of(2 * word + 1) * inverse);
          else if constexpr (kTerms > 1 &&
                             decltype(row_at(0, 0))::kIsBf16)  // with nothing to round
            v = (Vec<float>)((Words)v >> 16 | (Words)of(2 * word + 1));
          else if constexpr (kTerms > 1) v = paired(v, of(2 * word + 1));
          Whole{word * kWidth + col % kWidth}.store(panels[col / kWidth], v);
        }
    });
  }

  // out = a B, where row i of `panels` starts panel i of B. Integers count in this unit.
  void multiply(Matrix<float> a, Matrix<float> panels, int64_t depth, int64_t cols,
                Matrix<float> out, float unit = 1) {
    NoLookahead none;
    for (int64_t col = 0; col < cols; col += kWidth)
      for (int64_t row = 0; row < a.rows; row += Tile::kRows) {
        const int64_t rows = std::min<int64_t>(Tile::kRows, a.rows - row);
        const Matrix<Sum> sums{reinterpret_cast<Sum*>(out[row] + col), rows, cols - col,
                               out.row_stride};
        tile_.multiply({a[row], rows, a.row_stride}, panels[col / kWidth], depth, none, sums, false,
                       [] {});
        for (int64_t i = 0; kIntegers && i < rows; ++i) {
          float* const own = out[row + i] + col;
#pragma GCC unroll 4
          for (Whole at{0}; at.at < kWidth; at.at += kFloats)
            at.store(own, __builtin_convertvector((Vec<int32_t>)at.load(own), Vec<float>) * unit);
        }
      }
  }

  // Of the scores from `from` up to `to`. The others become -∞.
  static IMKERN_INLINE float largest_visible(float* s, int from, int to, int all) {
    const Vec<float> unseen = Vec<float>{} - std::numeric_limits<float>::infinity();
    const auto larger = [](auto a, auto b) { return a > b ? a : b; };
    Vec<float> top = unseen;
    const auto edge = [&](int at) __attribute__((always_inline)) {
      const auto place = (Vec<uint32_t>)(lane_numbers<int32_t>() + (at - from));
      const Vec<float> v = place < uint32_t(to - from) ? Whole{at}.load(s) : unseen;
      Whole{at}.store(s, v), top = larger(top, v);
    };
    int at = 0;
    for (; at < from; at += kFloats) edge(at);
    for (; at + 2 * kFloats <= to; at += 2 * kFloats)
      top = larger(top, larger(Whole{at}.load(s), Whole{at + kFloats}.load(s)));
    for (; at < all; at += kFloats) edge(at);
    return fold_lanes<float>(top, larger);
  }

  // p = exp(scale (s - top)), which for integers stays in s. Returns Σ p.
  IMKERN_INLINE float exponentials(float* s, float top, int64_t all, float* p) const {
    const float scale = kTerms == 1 ? scale_ : scale_ * 1.44269504f;
    Vec<float> total{};
    for (int64_t at = 0; at < all; at += kTerms * kFloats) {
      const Whole i{at}, j{at + kFloats};
      if constexpr (kTerms == 1) {
        const Vec<float> e = exp((i.load(s) - top) * scale);
        i.store(p, e), total += e;
      } else {
        const Vec<float> e = approximate_exp2((i.load(s) - top) * scale),
                         f = approximate_exp2((j.load(s) - top) * scale);
        if constexpr (kIntegers) i.store(s, e), j.store(s, f);
        else Whole{at / 2}.store(p, paired_along(e, f));
        total += e + f;
      }
    }
    return fold_lanes<float>(total, std::plus<>{});
  }

  // p = a multiple of e, in integers. Returns that multiple of the total.
  static IMKERN_INLINE float to_levels(const float* e, float total, int64_t all, float* p) {
    const float levels = std::min(32767.f, 0x1p17f / total);  // rounding at most doubles a value
    for (Whole i{0}; i.at < all; i.at += kFloats)
      store_narrowed<int16_t>(p + i.at / 2, nearest_integers(i.load(e) * levels));
    return total * levels;
  }

  int64_t bucket_columns() const {
    return std::max(relative_.keys.cols, relative_.queries.cols) / words(width_);
  }

  // Only the columns of `out` that lie in the range are written.
  void multiply_by_buckets(Matrix<float> a, Matrix<float> table, BucketRange range,
                           Matrix<float> out) {
    const int64_t first = range.first / kWidth * kWidth, size = words(width_) * kWidth;
    multiply(a, {table[head_] + first / kWidth * size, 0, 0, size}, words(width_),
             range.last + 1 - first, out.block(0, first, 0, 0));
  }

  void add_distances(int64_t first, Matrix<float> q) {
    const bool for_queries = relative_.keys.data, for_keys = relative_.queries.data;
    if (for_queries)
      multiply_by_buckets(q, relative_.keys,
                          by_distance_.range(first + 1 - length_, first + q.rows - 1), of_queries_);
    const Matrix<float> scores = scores_.block(0, 0, q.rows, length_);
    if (for_queries) by_distance_.add_by_query(of_queries_, first, scores);
    if (for_keys) by_distance_.add_by_key(of_keys_, first, scores);
    if (relative_.bias.data) by_distance_.add_bias(first, scores);
  }

  const Heads& heads_;
  const Relative<float>& relative_;
  const int64_t head_, width_, start_, length_, padded_;
  const float scale_;
  const Activations qkv_;
  const ByDistance by_distance_;
  Tile tile_;
  float units_[3] = {1, 1, 1};  // of q, k and v
  Matrix<float> q_, k_, keys_, values_, scores_, p_, sums_, of_queries_, of_keys_;
  Matrix<float>* matrices_[9];
  int taken_ = 0;
};

// A Relative without buckets adds nothing.
template <class Tile>
void packed_attention(Threads threads, Activations qkv, Heads heads, Relative<float> relative,
                      Activations context) {
  constexpr int64_t kQueries = PackedHead<Tile>::kQueries;
  const int64_t pairs = heads.sequences.count * heads.number;
  // With threads to spare, several share a head's queries, and each packs the head for itself.
  const int64_t parts = ceil_div(threads.count, std::max<int64_t>(pairs, 1));
  parallel_tasks(threads, pairs * parts, [&](int64_t task) {
    const int64_t part = task % parts, pair = task / parts, sequence = pair / heads.number;
    const int64_t length = heads.sequences.length(sequence);
    if (part * kQueries >= length) return;
    PackedHead<Tile> head(qkv, heads, relative, sequence, pair % heads.number);
    for (int64_t first = part * kQueries; first < length; first += parts * kQueries)
      head.attend(first, context);
  });
}

}  // namespace imkern::cpu
