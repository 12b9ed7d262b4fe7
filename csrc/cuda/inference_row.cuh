// What the row kernels of inference share. A block holds one row, in either precision.
#pragma once

#include "cuda/norm_row.cuh"

namespace imkern::cuda {

template <class T, class O>
IMKERN_DEVICE Pack<T> load(const Columns& at, const Either<T, O>& from) {
  return from.state.data ? at.load(from.state[blockIdx.x]) : at.load(from.operand[blockIdx.x]);
}

// To whichever of the two has data.
template <class T, class O>
IMKERN_DEVICE void store(const Columns& at, const Either<T, O>& to, const Pack<T>& pack) {
  if (to.state.data) at.store(to.state[blockIdx.x], pack);
  if (to.operand.data) at.store(to.operand[blockIdx.x], pack);
}

template <class T, class O>
IMKERN_DEVICE Pack<T> plus(const Columns& at, const Pack<T>& skip, Matrix<O> branches) {
  if (!branches.data) return skip;
  const Pack<T> branch = at.load(branches[blockIdx.x]);
  return generate([&](int i) { return skip[i] + branch[i]; });
}

// LayerNorm(skip + branch), or just `skip` if there is no branch.
template <class T, class O>
IMKERN_DEVICE Pack<T> add_norm(const Pack<T>& skip, const Sublayer<T, O>& sublayer) {
  if (!sublayer.branch.data) return skip;
  NormRow<T> n(sublayer.norm, sublayer.branch.cols);
  return n.normalise(plus(n.at, skip, sublayer.branch), sublayer.norm);
}

// Returns y, and writes those of its results that have data. y.last is applied even without a
// branch.
template <class T, class O>
IMKERN_DEVICE Pack<T> stored_norm(const Deferred<T, O>& y, Matrix<O> unit, T* rstd,
                                  Matrix<T> totals, const Either<T, O>& out) {
  NormRow<T> n(y.last.norm, y.width);
  const Pack<T> total = plus(n.at, add_norm(load(n.at, y.skip), y.first), y.last.branch);
  if (totals.data) n.at.store(totals[n.row], total);
  const Pack<T> normed = n.normalise(total, y.last.norm);
  store(n.at, out, normed);
  if (unit.data) n.save(unit, rstd);
  return normed;
}

template <class T, class O>
Matrix<T> shape_of(const Deferred<T, O>& y) {
  return {nullptr, y.rows, y.width, y.width};
}

}  // namespace imkern::cuda
