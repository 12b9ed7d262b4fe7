// Rows in the form that integer products and Winograd's rule need: rotated, scaled and rounded.
//
// With H orthogonal and any factors f, x·w = H(f x) · H(w / f). The factors balance the two sides'
// channels, and H spreads each outlier over as many as 256 channels. A row then looks like noise of
// one size. So a single scale suits all of it, and no two large terms meet in Winograd's sums.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "cpu/words.h"

namespace imkern::cpu {

constexpr int kRotationStep = 64;  // a row is filled up with zeros to a multiple of this

// A row's terms lie within ±RowTop and are stored plus Zero, for an instruction that takes them
// unsigned. The weight's lie within ±WeightTop. Floats are not rounded.
template <class TermType, int RowTop, int WeightTop, int Zero = 0, bool Winograd = false>
struct RotatedWords {
  using Term = TermType;
  using Sum = std::conditional_t<std::is_integral_v<Term>, uint32_t, float>;  // which may wrap
  static constexpr int kTerms = 4 / sizeof(Term), kParts = 1, kStep = kRotationStep / kTerms;
  static constexpr int kRowTop = RowTop, kWeightTop = WeightTop, kZero = Zero;
  static constexpr bool kScaled = true, kRotated = true, kWinograd = Winograd;
};

// What a row of either side keeps beside its words. The product of two rows is
// (the loop's sum - both excesses) times both scales.
template <class Sum>
struct Scaling {
  float scale;
  Sum excess;  // the loop's sum with a row of zeros on the other side
};

// A fixed sequence of ±1, with no pattern.
constexpr float sign_at(uint32_t i) {
  for (int round = 0; round < 3; ++round) i = (i ^ i >> 15) * 0x9E3779B1 + 1;
  return i >> 31 ? -1 : 1;
}

// The largest size among vectors. It compares their bits, in which NaN is larger than any number.
class Peak {
 public:
  IMKERN_INLINE void add(Vec<float> v) { bits_ = larger(bits_, (Vec<uint32_t>)v & 0x7FFFFFFF); }
  IMKERN_INLINE Vec<float> lanes() const { return (Vec<float>)bits_; }
  IMKERN_INLINE float value() const {
    const uint32_t bits = fold_lanes<uint32_t>(bits_, larger);
    return read_as<float>(&bits);
  }

 private:
  static constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Vec<uint32_t> bits_{};
};

// The row (x - origin) factors, of n terms. `origin` may be null.
template <bool IsBf16>
struct BalancedRow {
  Activations::Row<IsBf16> x;
  const float *origin, *factors;
  int64_t n;

  template <class At>
  IMKERN_INLINE Vec<float> load(At i) const {
    return (origin ? x.load(i) - i.load(origin) : x.load(i)) * i.load(factors);
  }
  // With zeros past its end.
  IMKERN_INLINE Vec<float> padded(int64_t at) const {
    if (at + kLanes<float> <= n) return load(Whole{at});
    return at < n ? load(Tail{at, int(n - at)}) : Vec<float>{};
  }
};

constexpr float kLeastUnit = 2 * std::numeric_limits<float>::min();  // whose inverse is finite

// The unit in which a row of n terms is rounded, given its norm as a multiple of its peak.
//
// The integers get a norm below √2³¹, with room for rounding to add √n / 2. So by Cauchy–Schwarz no
// product of two rows leaves 32 bits, and it does not matter that partial sums wrap.
IMKERN_INLINE float integer_unit(float peak, float norm, int64_t n, int top) {
  const float share = std::max(norm / (46300 - std::sqrt(float(n)) / 2), 1.f / top);
  return peak == 0 ? 0 : std::max(peak * share, kLeastUnit);
}

namespace rotation_detail {

struct Rotated;  // names a use of `scratch`

// Lanes i and i + Run become their sum and their difference, and so on for each shorter Run. The
// vectors go side by side, since one alone would mostly wait for its own results.
template <int Run, int Count, size_t... Lane>
IMKERN_INLINE void mix_lanes(Vec<float> (&v)[Count], std::index_sequence<Lane...> lanes) {
#pragma GCC unroll 64
  for (Vec<float>& each : v)
    each = each * Vec<float>{(Lane & Run ? -1.f : 1.f)...} +
           shuffle<float, (Lane ^ Run)...>(each, each);
  if constexpr (Run > 1) mix_lanes<Run / 2>(v, lanes);
}

// The same among whole vectors.
template <int Run, int Count>
IMKERN_INLINE void mix_vectors(Vec<float> (&v)[Count]) {
#pragma GCC unroll 64
  for (int i = 0; i < Count; ++i) {
    if (i & Run) continue;
    const Vec<float> a = v[i], b = v[i | Run];
    v[i] = a + b, v[i | Run] = a - b;
  }
  if constexpr (Run > 1) mix_vectors<Run / 2>(v);
}

// ±1 / √Size. Without these signs, one outlier would leave a pattern whose pairs never cancel.
template <int Size>
alignas(64) constexpr auto kSigns = [] {
  const float size = Size == 256 ? 0.0625f : Size == 128 ? 0.0883883476f : 0.125f;
  std::array<float, Size> signs{};
  for (int i = 0; i < Size; ++i) signs[i] = sign_at(~i) * size;
  return signs;
}();

// y = H x from `start` on, in as many blocks of Size as fit and then in smaller ones. Returns y's
// peak. A last few channels become equal terms, whose roundings in a large sum would add up. So
// their block comes first in y.
template <int Size = 256, class Row>
float hadamard(const Row x, float* y, int64_t start = 0, Peak peak = {}) {
  constexpr int kFloats = kLanes<float>, kCount = Size / kFloats;
  constexpr bool kLast = Size == kRotationStep;
  for (; start + (kLast ? 1 : Size) <= x.n; start += Size) {
    Vec<float> v[kCount];
#pragma GCC unroll 64
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = start + i * kFloats;
      v[i] = kLast ? x.padded(at) : x.load(Whole{at});
    }
    mix_lanes<kFloats / 2>(v, std::make_index_sequence<kFloats>{});
    mix_vectors<kCount / 2>(v);
    float* const to =
        start + Size > x.n ? y : y + start + (x.n % kRotationStep ? kRotationStep : 0);
#pragma GCC unroll 64
    for (int i = 0; i < kCount; ++i) {
      const Whole at{i * kFloats};
      at.store(to, v[i] *= at.load(kSigns<Size>.data()));
      peak.add(v[i]);
    }
  }
  if constexpr (!kLast) return hadamard<Size / 2>(x, y, start, peak);
  else return peak.value();
}

// The unit of a rotated row, which is not finite unless the row is. Floats get the norm 1.
template <class Term>
float unit_of(const float* x, int64_t n, float peak, int top) {
  const float inverse = 1 / std::max(peak, kLeastUnit);
  const auto squares = [=](Whole i) {  // of four vectors, so that the sum seldom waits for itself
    const auto of = [=](int part) { return i.load(x + part * n / 4) * inverse; };
    return (of(0) * of(0) + of(1) * of(1)) + (of(2) * of(2) + of(3) * of(3));
  };
  Vec<float> total{};
  for (Whole i{0}; sizeof(Term) > 1 && i.at < n / 4; i.at += kLanes<float>) total += squares(i);
  const float norm = std::sqrt(sizeof(Term) == 1 ? n : fold_lanes<float>(total, std::plus<>{}));
  if constexpr (std::is_integral_v<Term>) return integer_unit(peak, norm, n, top);
  else return peak == 0 ? 0 : std::max(peak * norm, kLeastUnit);
}

}  // namespace rotation_detail

// A word's terms come from neighbouring vectors: any order will do that both sides share.
//
// Winograd's rule takes lines of words in threes. It adds the first line of each side to the
// second of the other, and one of those sums must be signed, so a second line gets no Zero.
template <class Format, bool IsWeight, class Row>
Scaling<typename Format::Sum> rotate_to_words(Row x, WordRow words) {
  using Term = typename Format::Term;
  using Sum = typename Format::Sum;
  constexpr int kTerms = Format::kTerms, kZero = IsWeight ? 0 : Format::kZero;
  const int64_t all = round_up(x.n, kRotationStep);
  float* const room = scratch<rotation_detail::Rotated>(all);
  const float peak = rotation_detail::hadamard(x, room);
  const int top = IsWeight ? Format::kWeightTop : Format::kRowTop;
  const float unit = rotation_detail::unit_of<Term>(room, all, peak, top);
  const float inverse = unit == 0 ? 0 : 1 / unit;
  // Stores a vector of words, and returns their terms.
  const auto put = [=](int64_t word, int zero) __attribute__((always_inline)) {
    std::array<Vec<Sum>, kTerms> terms;
    Vec<uint32_t> bits{};
#pragma GCC unroll 4
    for (int t = 0; t < kTerms; ++t) {
      const Vec<float> v = Whole{word * kTerms + t * kLanes<float>}.load(room) * inverse;
      if constexpr (std::is_integral_v<Term>) terms[t] = nearest_integers(v) + zero;
      else terms[t] = v;
      bits |= ((Vec<uint32_t>)terms[t] & ~0u >> (32 - 32 / kTerms)) << 32 / kTerms * t;
    }
    return std::memcpy(words.at(4 * word), &bits, sizeof bits), terms;
  };
  Vec<Sum> pairs{}, against_zero{};
  int64_t word = 0;
  for (; Format::kWinograd && word + 3 * kLine <= all / kTerms; word += 3 * kLine)
    for (int64_t at = word; at < word + kLine; at += kLanes<float>) {
      const auto first = put(at, kZero), second = put(at + kLine, 0),
                 third = put(at + 2 * kLine, kZero);
#pragma GCC unroll 4
      for (int t = 0; t < kTerms; ++t)
        pairs += first[t] * second[t], against_zero += first[t] + third[t];
    }
  for (; word < all / kTerms; word += kLanes<float>)
    for (const Vec<Sum> term : put(word, kZero)) against_zero += term;
  if constexpr (IsWeight && Format::kZero) pairs += against_zero * Format::kZero;
  return {unit, fold_lanes<Sum>(pairs, std::plus<>{})};
}

}  // namespace imkern::cpu
