// The derivatives of LayerNorm's unit rows, unit = (s - mean(s)) rstd.
#pragma once

#include "math/portable.h"

namespace imkern::math {

// The means over a row of w and of w * unit.
template <class T>
struct Moments {
  T plain, along_unit;
};

// The Jacobian applied to w. It is symmetric, so this is both the VJP and the JVP.
template <class V, class T>
IMKERN_MATH V project(V w, V unit, T rstd, Moments<T> of_w) {
  return rstd * (w - of_w.plain - unit * of_w.along_unit);
}

template <class T>
IMKERN_MATH T log_rstd_tangent(T rstd, Moments<T> of_ts) {
  return -rstd * of_ts.along_unit;
}

// The tangent of project(dunit) is project(stretched(...)) + bend(...).
template <class V, class T>
IMKERN_MATH V stretched(V dunit, V tdunit, T tlog_rstd) {
  return tdunit + tlog_rstd * dunit;
}

template <class V, class T>
IMKERN_MATH V bend(V unit, V tunit, T rstd, T mean_dunit_unit, T mean_dunit_tunit) {
  return -rstd * (tunit * mean_dunit_unit + unit * mean_dunit_tunit);
}

}  // namespace imkern::math
