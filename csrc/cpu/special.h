// exp and the normal distribution on vectors. fp64 is for checking, so it calls the C library.
#pragma once

#include <cmath>
#include <initializer_list>

#include "cpu/simd.h"
#include "math/gelu.h"

namespace imkern::cpu {

// Coefficients run from the highest power down.
IMKERN_INLINE Vec<float> polynomial(Vec<float> x, std::initializer_list<float> coefficients) {
  Vec<float> y = Vec<float>{} + *coefficients.begin();
#pragma GCC unroll 8
  for (auto c = coefficients.begin() + 1; c != coefficients.end(); ++c) y = y * x + *c;
  return y;
}

// For x < 88, within about one ulp. Results that would be subnormal are 0; NaN stays NaN.
IMKERN_INLINE Vec<float> exp(Vec<float> x) {
  // Adding this rounds to an integer n, and leaves n + 127 in the lowest bits.
  constexpr float kRound = 0x1.8p23f + 127;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLn2High = 0x1.63p-1f, kLn2Low = 0.69314718055994531 - kLn2High;
  const Vec<float> rounded = x * 1.44269504f + kRound, n = rounded - kRound;
  const Vec<float> rest = x - n * kLn2High - n * kLn2Low;
  const Vec<float> taylor =
      polynomial(rest, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f});
  const auto two_to_n = (Vec<float>)((Vec<uint32_t>)rounded << 23);
  return x < -87.f ? Vec<float>{} : taylor * two_to_n;
}

// 2ˣ for x ≤ 0, within 3e-6 of its value, for a result that is rounded to 16 bits next. It is 0
// from -127 down, and NaN stays NaN. The polynomial is a minimax fit on [-1/2, 1/2].
IMKERN_INLINE Vec<float> approximate_exp2(Vec<float> x) {
  constexpr float kRound = 0x1.8p23f + 127;
  x = x < -127.f ? Vec<float>{} - 127 : x;
  const Vec<float> rounded = x + kRound, rest = x - (rounded - kRound);
  return polynomial(rest, {0.00958287326f, 0.0559064813f, 0.240240986f, 0.693124187f, 1.f}) *
         (Vec<float>)((Vec<uint32_t>)rounded << 23);
}

IMKERN_INLINE Vec<double> exp(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

// The tail beyond |z| is exp(-z²/2) t P(t), with t = 1 / (1 + 0.3 |z|). P is a minimax fit,
// within 2e-9 before rounding.
IMKERN_INLINE math::Normal<Vec<float>> normal(Vec<float> z) {
  const Vec<float> bell = exp(-0.5f * z * z), t = 1.f / (1.f + 0.3f * (z < 0.f ? -z : z));
  const Vec<float> tail = bell * t *
                          polynomial(t, {0.0287106499f, -0.121938408f, 0.131706654f, 0.0316444631f,
                                         0.0719468659f, 0.121563246f, 0.116385755f, 0.119980776f});
  return {z < 0.f ? tail : 1.f - tail, bell * float(math::kInverseSqrt2Pi)};
}

// GELU within 1e-4, in a third of the instructions, for a result that is rounded to 16 bits or
// fewer next. It is relu(z) - t Q(t), where t = min(|z|, 4.25) and Q is a minimax fit of the tail.
IMKERN_INLINE Vec<float> approximate_gelu(Vec<float> z) {
  const auto size = (Vec<float>)((Vec<uint32_t>)z & 0x7FFFFFFF);
  const Vec<float> t = size < 4.25f ? size : Vec<float>{} + 4.25f;
  const Vec<float> tail =
      polynomial(t, {3.61733801e-05f, -0.000605095527f, 0.00349139306f, -0.00485320156f,
                     -0.0283188075f, 0.109106801f, -0.0284201093f, -0.391491115f, 0.499665409f});
  return (z < 0.f ? Vec<float>{} : z) - t * tail;
}

IMKERN_INLINE math::Normal<Vec<double>> normal(Vec<double> z) {
  Vec<double> cdf{};
  for (int i = 0; i < kLanes<double>; ++i) cdf[i] = 0.5 * std::erfc(-z[i] * math::kInverseSqrt2);
  return {cdf, exp(-0.5 * z * z) * math::kInverseSqrt2Pi};
}

}  // namespace imkern::cpu
