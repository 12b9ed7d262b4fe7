// m = dropout(f(z)) in its four forms, for each of the contract's activations f. If z is twice as
// wide as m, a row holds z and then a gate, and m = dropout(f(z) gate).
#pragma once

#include <stdexcept>
#include <string_view>

#include "cpu/dropout.h"
#include "cpu/parallel.h"
#include "cpu/special.h"

namespace imkern::cpu {

enum class Activation { kGelu, kGeluTanh, kRelu, kSilu, kTanh };

inline Activation activation_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"gelu", "gelu_tanh", "relu", "silu", "tanh"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) throw std::invalid_argument("an unknown activation");
  return Activation(found - kNames);
}

// f and its first two derivatives.
template <class T>
struct Curve {
  Vec<T> value, slope, curvature;
};

// Of z sigmoid(w), given w and its derivatives.
template <class T>
IMKERN_INLINE Curve<T> times_sigmoid(Vec<T> z, Curve<T> w) {
  const Vec<T> one = Vec<T>{} + 1, small = exp(w.value < 0 ? w.value : -w.value);
  const Vec<T> on = (w.value < 0 ? small : one) / (1 + small);
  const Vec<T> off = (w.value < 0 ? one : small) / (1 + small);
  return {z * on, on + z * on * off * w.slope,
          on * off * (2 * w.slope + z * ((off - on) * w.slope * w.slope + w.curvature))};
}

template <class T>
IMKERN_INLINE Curve<T> curve(Activation activation, Vec<T> z) {
  const Vec<T> zero{}, one = zero + 1;
  switch (activation) {
    case Activation::kGelu: {
      const auto n = normal(z);
      return {math::gelu(z, n), math::gelu_vjp(z, n, one), math::gelu_curvature(z, n)};
    }
    case Activation::kGeluTanh: {  // (1 + tanh u) / 2 is the sigmoid of 2 u
      constexpr T c = 4 * math::kInverseSqrt2Pi, a = 0.044715;
      return times_sigmoid<T>(z, {c * (z + a * z * z * z), c + 3 * a * c * z * z, 6 * a * c * z});
    }
    case Activation::kRelu:
      return {z < 0 ? zero : z, z > 0 ? one : zero, zero};
    case Activation::kSilu:
      return times_sigmoid<T>(z, {z, one, zero});
    default:
      for (int i = 0; i < kLanes<T>; ++i) z[i] = std::tanh(z[i]);
      return {z, 1 - z * z, -2 * z * (1 - z * z)};
  }
}

// One vector of a row of m, and what lies at its place in the other matrices.
template <class T, class At>
struct Activated {
  At i;
  int64_t row, gates;  // the column at which the gates start, or 0 if there are none
  RowMask<T> mask;

  IMKERN_INLINE Vec<T> input(Matrix<T> z) const { return i.load(z[row]); }
  IMKERN_INLINE Vec<T> gate(Matrix<T> z, T absent) const {
    return gates ? i.load(z[row] + gates) : Vec<T>{} + absent;
  }
  IMKERN_INLINE Vec<T> dropped(Matrix<T> dm) const { return mask(i.at, i.load(dm[row])); }
  IMKERN_INLINE void drop_into(Matrix<T> m, Vec<T> v) const { i.store(m[row], mask(i.at, v)); }
  IMKERN_INLINE void store(Matrix<T> dz, Vec<T> dinput, Vec<T> dgate) const {
    i.store(dz[row], dinput);
    if (gates) i.store(dz[row] + gates, dgate);
  }
};

// Calls body(place, f there, the gate or 1) for each vector of an m of this width.
template <class T, class Body>
void for_activated(Threads threads, Matrix<T> z, Activation activation, Dropout dropout,
                   int64_t width, Body body) {
  parallel_rows(threads, z.rows, z.cols, [&](int64_t row) {
    const RowMask<T> mask = row_mask<T>(dropout, row);
    for_each<T>(width, [=](auto i) __attribute__((always_inline)) {
      const Activated<T, decltype(i)> at{i, row, z.cols - width, mask};
      body(at, curve<T>(activation, at.input(z)), at.gate(z, 1));
    });
  });
}

template <class T>
void activate(Threads threads, Matrix<T> z, std::string_view name, Matrix<T> m,
              Dropout dropout = {}) {
  for_activated(threads, z, activation_named(name), dropout, m.cols,
                [=](auto at, auto f, auto gate) { at.drop_into(m, f.value * gate); });
}

template <class T>
void activate_vjp(Threads threads, Matrix<T> z, Matrix<T> dm, std::string_view name, Matrix<T> dz,
                  Dropout dropout = {}) {
  for_activated(threads, z, activation_named(name), dropout, dm.cols,
                [=](auto at, auto f, auto gate) {
                  const Vec<T> d = at.dropped(dm);
                  at.store(dz, f.slope * gate * d, f.value * d);
                });
}

template <class T>
void activate_jvp(Threads threads, Matrix<T> z, Matrix<T> tz, std::string_view name, Matrix<T> tm,
                  Dropout dropout) {
  for_activated(threads, z, activation_named(name), dropout, tm.cols,
                [=](auto at, auto f, auto gate) {
                  at.drop_into(tm, f.slope * at.input(tz) * gate + f.value * at.gate(tz, 0));
                });
}

template <class T>
void activate_vjp_tangent(Threads threads, Matrix<T> z, Matrix<T> dm, Matrix<T> tz, Matrix<T> tdm,
                          std::string_view name, Matrix<T> tdz, Dropout dropout) {
  for_activated(threads, z, activation_named(name), dropout, dm.cols,
                [=](auto at, auto f, auto gate) {
                  const Vec<T> d = at.dropped(dm), td = at.dropped(tdm), t = at.input(tz);
                  at.store(tdz,
                           f.slope * (at.gate(tz, 0) * d + gate * td) + f.curvature * t * gate * d,
                           f.slope * t * d + f.value * td);
                });
}

}  // namespace imkern::cpu
