// The derivatives of p = softmax(s). A mean is over a row, weighted by p.
#pragma once

#include "math/portable.h"

namespace imkern::math {

// The Jacobian applied to w. It is symmetric, so this is both the VJP and the JVP.
template <class V, class T>
IMKERN_MATH V softmax_vjp(V p, V w, T mean_w) {
  return p * (w - mean_w);
}

template <class V, class T>
IMKERN_MATH V softmax_vjp_tangent(V p, V dp, T mean_dp, V tp, V tdp, T tmean_dp) {
  return softmax_vjp(tp, dp, mean_dp) + softmax_vjp(p, tdp, tmean_dp);
}

}  // namespace imkern::math
