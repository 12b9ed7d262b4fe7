// Rows in the form that integer products and Winograd's rule need: rotated, scaled and rounded.
//
// With H orthogonal and any factors f, x·w = H(f x) · H(w / f). The factors balance the two sides'
// channels, and H spreads each outlier over as many as 256 channels. A row then looks like noise of
// one size. So a single scale suits all of it, and no two large terms meet in Winograd's sums.
#pragma once

#include <array>
#include <cmath>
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
  static constexpr bool kRotated = true, kWinograd = Winograd;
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

namespace rotation_detail {

// Lanes i and i + Run become their sum and their difference, and so on for each shorter Run.
template <int Run, size_t... Lane>
IMKERN_INLINE Vec<float> mix_lanes(Vec<float> v, std::index_sequence<Lane...> lanes) {
  v = v * Vec<float>{(Lane & Run ? -1.f : 1.f)...} + shuffle<float, (Lane ^ Run)...>(v, v);
  if constexpr (Run > 1) return mix_lanes<Run / 2>(v, lanes);
  else return v;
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

// Multiplies as many blocks of Size as fit by a Hadamard matrix, and the rest in smaller blocks.
// Returns the peak.
template <int Size = 256>
float hadamard(float* x, int64_t n, Peak peak = {}) {
  constexpr int kFloats = kLanes<float>, kCount = Size / kFloats;
  for (; n >= Size; n -= Size, x += Size) {
    Vec<float> v[kCount];
#pragma GCC unroll 64
    for (int i = 0; i < kCount; ++i)
      v[i] =
          mix_lanes<kFloats / 2>(Whole{i * kFloats}.load(x), std::make_index_sequence<kFloats>{});
    mix_vectors<kCount / 2>(v);
#pragma GCC unroll 64
    for (int i = 0; i < kCount; ++i) {
      const Whole at{i * kFloats};
      at.store(x, v[i] *= at.load(kSigns<Size>.data()));
      peak.add(v[i]);
    }
  }
  if constexpr (Size > kRotationStep) return hadamard<Size / 2>(x, n, peak);
  else return peak.value();
}

// The unit in which a row is rounded. It is not finite unless the row is.
//
// Integer rows get a norm below √2³¹, with room for rounding to add √n / 2. So by Cauchy–Schwarz no
// product of two leaves 32 bits, and it does not matter that partial sums wrap. Floats get norm 1.
template <class Term>
float unit_of(const float* x, int64_t n, float peak, int top) {
  if (peak == 0) return 0;
  constexpr float kLeast = 2 * std::numeric_limits<float>::min();  // whose inverse is finite
  const float root = std::sqrt(float(n)), inverse = 1 / std::max(peak, kLeast);
  const auto square = [=](auto i) { return (i.load(x) * inverse) * (i.load(x) * inverse); };
  const float norm = sizeof(Term) == 1 ? root : std::sqrt(sum<float>(n, square));  // in peaks
  const float share =
      std::is_integral_v<Term> ? std::max(norm / (46300 - root / 2), 1.f / top) : norm;
  return std::max(peak * share, kLeast);
}

}  // namespace rotation_detail

// `x` has n values, already times their factors, and room for whole steps. It is overwritten.
//
// Winograd's rule takes lines of words in threes. It adds the first line of each side to the
// second of the other, and one of those sums must be signed, so a second line gets no Zero.
template <class Format, bool IsWeight>
Scaling<typename Format::Sum> rotate_to_words(float* x, int64_t n, WordRow words) {
  using Term = typename Format::Term;
  using Sum = typename Format::Sum;
  constexpr int kRun = kLine * Format::kTerms, kZero = IsWeight ? 0 : Format::kZero;
  const int64_t all = round_up(n, kRotationStep);
  std::fill(x + n, x + all, 0.f);
  const float peak = rotation_detail::hadamard(x, all);
  const int top = IsWeight ? Format::kWeightTop : Format::kRowTop;
  const float unit = rotation_detail::unit_of<Term>(x, all, peak, top);
  const float inverse = unit == 0 ? 0 : 1 / unit;
  const auto put = [=](int64_t at, int zero) __attribute__((always_inline)) {
    char* const to = words.at(at * sizeof(Term));
    if constexpr (std::is_integral_v<Term>) {
      const Vec<Sum> q = nearest_integers(Whole{at}.load(x) * inverse) + zero;
      return store_narrowed<Term>(to, q), q;
    } else {
      const Vec<Sum> q = Whole{at}.load(x) * inverse;
      return Whole{0}.store(reinterpret_cast<float*>(to), q), q;
    }
  };
  Vec<Sum> pairs{}, against_zero{};
  int64_t at = 0;
  for (; Format::kWinograd && at + 3 * kRun <= all; at += 3 * kRun)
#pragma GCC unroll 4
    for (int i = 0; i < kRun; i += kLanes<float>) {
      const Vec<Sum> first = put(at + i, kZero), second = put(at + i + kRun, 0);
      pairs += first * second, against_zero += first + put(at + i + 2 * kRun, kZero);
    }
  for (; at < all; at += kLanes<float>) against_zero += put(at, kZero);
  if constexpr (IsWeight && Format::kZero) pairs += against_zero * Format::kZero;
  return {unit, fold_lanes<Sum>(pairs, [](auto a, auto b) { return a + b; })};
}

}  // namespace imkern::cpu
