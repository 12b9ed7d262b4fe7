// GELU, m = z Φ(z), and its gated form, m = gelu(z) gate, with their first two derivatives.
#pragma once

#include "math/portable.h"

namespace imkern::math {

constexpr double kInverseSqrt2 = 0.70710678118654752, kInverseSqrt2Pi = 0.39894228040143268;

// Φ(z) and φ(z), which each device has its own best way to compute.
template <class V>
struct Normal {
  V cdf, density;
};

template <class V>
IMKERN_MATH V gelu(V z, Normal<V> n) {
  return z * n.cdf;
}

template <class V>
IMKERN_MATH V gelu_vjp(V z, Normal<V> n, V dm) {
  return (n.cdf + z * n.density) * dm;
}

template <class V>
IMKERN_MATH V gelu_curvature(V z, Normal<V> n) {
  return (2 - z * z) * n.density;
}

template <class V>
IMKERN_MATH V gelu_vjp_tangent(V z, Normal<V> n, V dm, V tz, V tdm) {
  return gelu_vjp(z, n, tdm) + gelu_curvature(z, n) * tz * dm;
}

template <class V>
struct Gated {
  V z, gate;
};

template <class V>
IMKERN_MATH V geglu(Gated<V> at, Normal<V> n) {
  return gelu(at.z, n) * at.gate;
}

template <class V>
IMKERN_MATH V geglu_jvp(Gated<V> at, Normal<V> n, Gated<V> t) {
  return gelu_vjp(at.z, n, t.z) * at.gate + gelu(at.z, n) * t.gate;
}

template <class V>
IMKERN_MATH Gated<V> geglu_vjp(Gated<V> at, Normal<V> n, V dm) {
  return {gelu_vjp(at.z, n, at.gate * dm), gelu(at.z, n) * dm};
}

template <class V>
IMKERN_MATH Gated<V> geglu_vjp_tangent(Gated<V> at, Normal<V> n, V dm, Gated<V> t, V tdm) {
  return {gelu_vjp_tangent(at.z, n, at.gate * dm, t.z, t.gate * dm + at.gate * tdm),
          gelu_vjp(at.z, n, t.z) * dm + gelu(at.z, n) * tdm};
}

}  // namespace imkern::math
