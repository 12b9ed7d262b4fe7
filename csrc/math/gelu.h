// GELU, m = z Φ(z), with its first two derivatives.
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

}  // namespace imkern::math
