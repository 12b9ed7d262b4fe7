// The residual r = h - x - f(h), and the step h - η g on ‖r‖².
#pragma once

#include "math/portable.h"

namespace imkern::math {

constexpr double kSteepnessFloor = 1e-24;

// f(h) = scale (Layer(h) - shift h).
template <class T>
struct Field {
  T scale, shift;
};

// base - f(h), given y = Layer(h). f is linear in (y, h), so this serves J and Jᵀ too.
template <class V, class T>
IMKERN_MATH V minus_field(V base, V y, V h, Field<T> field) {
  return base - field.scale * (y - field.shift * h);
}

// h + f(h).
template <class V, class T>
IMKERN_MATH V plus_field(V y, V h, Field<T> field) {
  return h - minus_field(V{}, y, h, field);
}

// g = 2 (r - Jᵀ r), given the layer's VJP of r.
template <class V, class T>
IMKERN_MATH V slope(V r, V dh, Field<T> field) {
  return 2 * minus_field(r, dh, r, field);
}

template <class T>
IMKERN_MATH T over_steepness(T numerator, T steepness) {
  return numerator / (steepness < T(kSteepnessFloor) ? T(kSteepnessFloor) : steepness);
}

template <class T>
IMKERN_MATH T polyak_size(T squares, T steepness, T lr) {
  const T size = over_steepness(squares, steepness);
  return size > lr ? lr : size;
}

template <class T>
IMKERN_MATH T polyak_k(T c_dot_g, T steepness, T size, T lr) {
  return size < lr ? over_steepness(c_dot_g, steepness) : T(0);
}

// v = η (c - 2 k g). Below the floor, η no longer depends on g.
template <class V, class T>
IMKERN_MATH V polyak_direction(V c, V g, T k, T steepness, T size) {
  return size * (c - (steepness < T(kSteepnessFloor) ? T(0) : 2 * k) * g);
}

}  // namespace imkern::math
